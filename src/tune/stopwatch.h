// Timing, for the tools.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "base/thread.h"

namespace hushring::tuning {

class Stopwatch {
 public:
  double microseconds() const { return std::chrono::duration<double, std::micro>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

inline double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

// After one run that only warms up.
template <class Body>
double medianMicroseconds(unsigned repeats, Body body) {
  body();
  std::vector<double> times(repeats);
  for (double& time : times) {
    const Stopwatch watch;
    body();
    time = watch.microseconds();
  }
  return median(std::move(times));
}

// Spins, but yields now and then, since whoever we wait for may need this core.
template <class Condition>
void spinUntil(Condition met) {
  for (unsigned polls = 1; !met(); ++polls) polls % 32 ? cpuRelax() : std::this_thread::yield();
}

}  // namespace hushring::tuning
