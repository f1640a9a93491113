// Waiting for work that only polling can find.
#pragma once

#include <chrono>

#include "base/progress.h"

namespace hushring {

// Spins while this thread's own polls move bytes, yielding to any rank that shares the core. After that it sleeps for a
// small fraction of the time already spent, so a long wait costs next to no CPU and ends hardly later.
class Backoff {
 public:
  // Call when a poll has found nothing to do.
  void pause();

 private:
  uint64_t progress_ = threadProgress;
  std::chrono::steady_clock::time_point quietSince_ = std::chrono::steady_clock::now();
};

}  // namespace hushring
