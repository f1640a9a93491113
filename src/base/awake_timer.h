// A time limit that does not run while this process is stopped, as by a debugger or a scheduler's SIGSTOP.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace hushring {

// A stop shows as a long gap between two calls of expired(), so a gap counts for at most an eighth of the limit. A
// caller that blocks must therefore call again within `nextWait()`.
class AwakeTimer {
 public:
  using Clock = std::chrono::steady_clock;

  explicit AwakeTimer(Clock::duration limit) : AwakeTimer(limit, limit / 8) {}
  // For a caller that polls much more often.
  AwakeTimer(Clock::duration limit, Clock::duration longestGap) : limit_(limit), longestGap_(longestGap) {}

  bool expired() {
    const Clock::time_point now = Clock::now();
    elapsed_ += std::min(now - std::exchange(lastLook_, now), longestGap_);
    return elapsed_ >= limit_;
  }

  std::chrono::milliseconds nextWait() const {
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(std::min(limit_ - elapsed_, longestGap_));
    return std::max(wait, std::chrono::milliseconds(1));
  }

  void restart() { *this = AwakeTimer(limit_, longestGap_); }

 private:
  Clock::duration limit_, longestGap_, elapsed_{};
  Clock::time_point lastLook_ = Clock::now();
};

}  // namespace hushring
