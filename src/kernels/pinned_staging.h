// The device engine's staging: pinned cells in one range of addresses, so that a worker finds any by its number.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "base/numa.h"
#include "base/pages.h"
#include "kernels/cuda_handles.h"

namespace hushring {

// Addresses are reserved for as many cells as a job can name, and memory is pinned in parts. Parts share no page, as a
// NIC is given access by the page.
class PinnedStaging {
 public:
  static constexpr size_t kMaxCells = 65535;

  // On the current device, which is `device`.
  PinnedStaging(int device, size_t cells);

  Bytes first() const { return first_; }
  // Where a worker finds cell 0.
  uint8_t* onDevice() const { return onDevice_; }
  // No cell from this one on is pinned.
  size_t end() const { return end_; }

  // Pins so many more cells, after a gap that makes them start on a page. With the device current; from any thread.
  Bytes extend(size_t cells);

 private:
  Bytes pin(size_t firstCell, size_t cells);

  const NumaNode node_;
  const Pages reserved_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<uint8_t, CudaRelease<cudaHostUnregister>>> parts_;
  uint8_t* onDevice_ = nullptr;
  std::atomic<size_t> end_ = 0;
  const Bytes first_;
};

}  // namespace hushring
