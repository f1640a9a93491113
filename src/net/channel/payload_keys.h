// The payload's epochs. The next begins while the last one's chunks are still being worked on, so nothing stalls.
#pragma once

#include "engine/engine.h"

namespace hushring {

class PayloadKeys {
 public:
  struct Epoch {
    TrafficKey key;
    std::unique_ptr<Engine::Key> onHost, onDevice;  // prepared at first use
    uint64_t bytes = 0, segments = 0;
    unsigned users = 0;

    void clear() noexcept;
  };

  explicit PayloadKeys(KeyRatchet ratchet);

  // Whether the current epoch would stay within `limit` bytes, and within the limit on segments.
  bool fits(uint64_t bytes, uint64_t limit) const;
  // Starts the next epoch. Returns false while the previous one is still in use, which needs a very small rekey limit.
  [[nodiscard]] bool advance();

  // Charges the bytes to the current epoch, and keeps its key until the release.
  Epoch& use(uint64_t bytes);
  void release(Epoch& epoch) noexcept;

 private:
  KeyRatchet ratchet_;
  std::array<Epoch, 2> epochs_;
  size_t current_ = 0;
};

}  // namespace hushring
