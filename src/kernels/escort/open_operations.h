// Counts the network operations of one communicator's launches, for LaunchWords::operations.
#pragma once

#include <array>

#include "kernels/device/worker.h"

namespace hushring::escort {

// The number of an operation's launch when that is not known, as in a graph. It counts as older than any other.
inline constexpr uint32_t kUnknownLaunch = 0;

// A wrong count only makes a worker leave early or late. So it takes any sequence of calls, and never allocates.
class OpenOperations {
 public:
  void start(uint32_t launch) noexcept {
    if (launch == kUnknownLaunch) {
      ++unknown_;
      return;
    }
    if (known_++ == 0 || comesAfter(oldest_, launch)) oldest_ = launch;
    if (known_ == 1 || comesAfter(launch, begun_)) begun_ = launch;
    ++countOf(launch);
  }

  void stop(uint32_t launch) noexcept {
    if (launch == kUnknownLaunch) {
      unknown_ -= unknown_ > 0;
      return;
    }
    if (countOf(launch) == 0) return;
    --countOf(launch), --known_;
    while (known_ > 0 && countOf(oldest_) == 0) ++oldest_;
  }

  void stopAll() noexcept {
    if (known_ > 0) counts_.fill(0);
    known_ = unknown_ = 0;
  }

  uint32_t begun() const noexcept { return begun_; }

  uint64_t word() const noexcept {
    constexpr uint32_t kFar = 1 << 30;
    const uint32_t oldest = unknown_ > 0 ? begun_ - kFar : known_ > 0 ? oldest_ : begun_ + kFar;
    return uint64_t{oldest} << 32 | begun_;
  }

 private:
  uint32_t& countOf(uint32_t launch) { return counts_[launch % counts_.size()]; }

  std::array<uint32_t, 1024> counts_{};  // a hardware queue holds no more launches
  uint32_t known_ = 0, unknown_ = 0;
  uint32_t begun_ = 0, oldest_ = 0;
};

}  // namespace hushring::escort
