// Chooses, from the events that one of NCCL's threads reports, the moment to enqueue each worker's end signal.
#pragma once

#include "kernels/escort/escort.h"

namespace hushring::escort {

// Enqueuing the signal takes CUDA calls, which may block. So it is deferred until NCCL has posted the kernel's proxy
// work, or until the thread leaves NCCL's API if NCCL reports that event.
class LaunchingThread {
 public:
  LaunchingThread() = default;
  LaunchingThread(const LaunchingThread&) = delete;
  LaunchingThread& operator=(const LaunchingThread&) = delete;
  // A non-blocking communicator's thread ends without another event if its launch failed.
  ~LaunchingThread() { signalEnds(); }

  void entersApi() noexcept { inApi_ = true; }
  void beforeLaunch(CommState& commState, cudaStream_t stream) noexcept;
  void afterLaunch() noexcept;
  // Also reported from inside CUDA host functions, whose thread owes no signal and so calls nothing.
  void postedProxyWork() noexcept;
  void leavesApi() noexcept;

 private:
  void signalEnds() noexcept;

  bool inApi_ = false;
  CommState* launching_ = nullptr;
  CommState* owed_ = nullptr;  // the CommStates, of any GPU, that await their signal
};

}  // namespace hushring::escort
