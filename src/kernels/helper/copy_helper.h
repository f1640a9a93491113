// A way to a GPU's memory that needs no call in this process's CUDA context. docs/internals/escort.md says why.
#pragma once

#include <map>
#include <memory>

#include "kernels/helper/helper_process.h"

namespace hushring::helper {

// One for each GPU. Safe from any thread, but the shared memory serves one user at a time. It must outlive its
// attachments.
class CopyHelper {
 public:
  // The memory can be reached for as long as this is held. Dropping it makes no CUDA call, and must come before the
  // memory is freed.
  using Attachment = std::shared_ptr<const void>;

  // How to reach a range of memory.
  struct Reach {
    bool onDevice = false;
    uint64_t address = 0;  // on the device, as the helper has it mapped
  };

  // For the calling thread's current GPU. See HelperProcess.
  CopyHelper(const std::string& program, std::chrono::milliseconds timeout);
  ~CopyHelper();

  HelperProcess& process() { return process_; }

  // Has the helper map the allocation that holds the range, unless it has already. The range may have been rounded out
  // to whole pages. Makes CUDA calls, with the GPU current. Throws if the allocation cannot be shared, or if there are
  // several.
  [[nodiscard]] Attachment attach(const void* data, size_t bytes);
  // Notes that the CPU can reach the range by itself.
  [[nodiscard]] Attachment attachHost(const void* data, size_t bytes);
  // Nothing unless one attachment holds all of the range.
  std::optional<Reach> reach(const void* data, size_t bytes);

  // Returns once all are done, in this order, and visible to the GPU.
  void copy(std::span<const Copy> copies);

 private:
  struct Driver;
  struct Mapping {
    uint64_t bytes, id, address;
    std::weak_ptr<const void> attachment;
  };

  Attachment attachAllocation(uint64_t base, size_t size);
  uint64_t exportToHelper(uint64_t base, size_t bytes);
  void detach(uint64_t base, uint64_t address) noexcept;

  const std::unique_ptr<const Driver> driver_;
  HelperProcess process_;
  std::mutex attaching_;
  std::mutex mutex_;                              // for what follows; never held across a CUDA call or an order
  std::map<uint64_t, Mapping> mappings_;          // by the allocation's start here; none overlaps another
  std::multimap<uint64_t, uint64_t> hostRanges_;  // from start to end
};

}  // namespace hushring::helper
