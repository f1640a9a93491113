// The device engine's staging: pinned slots in one range of addresses, so that a worker finds a slot by its index.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "base/numa.h"
#include "base/pages.h"
#include "kernels/cuda_handles.h"

namespace hushring {

// Addresses are reserved for as many slots as a job can name, and memory is pinned in parts. Parts share no page, as a
// NIC is given access by the page.
class PinnedStaging {
 public:
  static constexpr size_t kMaxStagingSlots = 65535;

  // On the current device, which is `device`.
  PinnedStaging(int device, size_t stagingSlots);

  Bytes first() const { return first_; }
  // Where a worker finds staging slot 0.
  uint8_t* onDevice() const { return onDevice_; }
  // One past the last pinned slot.
  size_t end() const { return end_; }

  // Pins `stagingSlots` more slots, starting on a page boundary. Any thread may call it, with the device current.
  Bytes extend(size_t stagingSlots);

 private:
  Bytes pin(size_t firstSlot, size_t stagingSlots);

  const NumaNode node_;
  const Pages reserved_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<uint8_t, CudaRelease<cudaHostUnregister>>> parts_;
  uint8_t* onDevice_ = nullptr;
  std::atomic<size_t> end_ = 0;
  const Bytes first_;
};

}  // namespace hushring
