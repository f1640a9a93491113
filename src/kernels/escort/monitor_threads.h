// The two threads of an escort: one for its sweeper, whose launches may block, and one for its watchdog.
#pragma once

#include <chrono>
#include <condition_variable>
#include <thread>

#include "kernels/escort/escort.h"

namespace hushring::escort {

// Both poll while there is work, which spares NCCL's threads the cost of waking them, and sleep soon after it ends.
class MonitorThreads {
 public:
  MonitorThreads(Escort& escort, std::chrono::milliseconds timeout);
  ~MonitorThreads();

  // Ends both threads, so that none calls a CUDA runtime that is unloading. It waits only briefly for a blocked launch.
  void stop() noexcept;

 private:
  void sweep();
  void watch(std::chrono::milliseconds timeout);
  void alertWatchdog() noexcept;

  Escort& escort_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> alerted_ = false;  // there was activity since the watchdog's last tick
  std::atomic<bool> looking_ = false;  // the sweeper may be blocked in a launch, and so unable to tell of new jobs
  std::mutex mutex_;
  std::condition_variable changed_;
  bool sweeperEnded_ = false;
  std::thread watchdog_, sweeper_;
};

}  // namespace hushring::escort
