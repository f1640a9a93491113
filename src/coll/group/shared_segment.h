// Shared memory with no name in any file system, so that nothing is left of it after a crash.
#pragma once

#include <memory>

#include "base/file.h"

namespace hushring {

class SharedSegment {
 public:
  // How a process of the same user finds a segment: as one of its owner's descriptors.
  struct Locator {
    std::array<uint8_t, 8> domain{};  // equal where process ids and users mean the same
    uint32_t process = 0, descriptor = 0;
    std::array<uint8_t, 8> name{};
  };

  // A new one, of no size.
  SharedSegment();
  explicit SharedSegment(const Locator& locator);

  const Locator& locator() const { return locator_; }
  // Only the pages that are touched take memory.
  void resize(size_t bytes);
  // The mapping may outlive the segment.
  std::shared_ptr<uint8_t> map(size_t offset, size_t bytes) const;

 private:
  Locator locator_;
  Descriptor file_;
};

}  // namespace hushring
