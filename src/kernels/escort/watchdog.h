// Ticks the escort, and turns a stall into a message and an error. It never calls CUDA, so it cannot be held up itself.
#pragma once

#include <chrono>

#include "kernels/escort/escort.h"

namespace hushring::escort {

// It counts its own ticks rather than time, so that a process that was stopped or starved does not look stuck.
class Watchdog {
 public:
  Watchdog(Escort& escort, std::chrono::milliseconds timeout);

  // Once in each Escort::kTick. False if there is nothing to watch.
  bool tick() noexcept;

 private:
  void report(const char* what) noexcept;

  Escort& escort_;
  const std::chrono::milliseconds timeout_;
  const uint64_t limitTicks_;
  uint64_t progress_ = 0, stalledTicks_ = 0;
};

}  // namespace hushring::escort
