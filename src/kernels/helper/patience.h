// Decides how long a job waits for a worker before the CPU takes it over. Only speed depends on the answer.
#pragma once

#include <algorithm>
#include <chrono>
#include <optional>

#include "kernels/device_engine.h"

namespace hushring::helper {

// For one thread at a time.
class Patience {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::milliseconds kForRunning{1000}, kUsual{100}, kBrief{1};
  // Waiting in vain costs kUsual at most once in this time, unless a worker is on its way.
  static constexpr std::chrono::seconds kMemory{10};

  // `claimed` counts the jobs that workers have taken so far.
  bool exhausted(Clock::time_point posted, Clock::time_point now, uint64_t claimed, Presence presence) {
    if (claimed != claimed_) claimed_ = claimed, progressAt_ = now, absent_ = false;
    const Clock::duration waited = now - std::max(posted, progressAt_);
    if (presence == Presence::kRunning) return waited >= kForRunning;
    if (absent_) return true;
    const bool again = presence == Presence::kNone && tookOverAt_ && now - *tookOverAt_ < kMemory;
    return waited >= (again ? kBrief : kUsual);
  }

  void noteTakeover(Clock::time_point now) { tookOverAt_ = now, absent_ = true; }
  // No worker has taken a job since the CPU last did.
  bool workersAbsent() const { return absent_; }

 private:
  uint64_t claimed_ = 0;
  Clock::time_point progressAt_;
  std::optional<Clock::time_point> tookOverAt_;
  bool absent_ = false;
};

}  // namespace hushring::helper
