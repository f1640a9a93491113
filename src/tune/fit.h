// Fitting Tenc(s, t) = a + s / (A + B (t - 1)) to measured times.
#pragma once

#include <span>

#include "base/profile.h"

namespace hushring::tuning {

struct SealSample {
  uint64_t bytes = 0;
  unsigned ways = 1;
  double microseconds = 0;
};

// Minimises the squares of the relative errors, with a >= leastSetUp and 0 <= B <= A. Where every sample has one way,
// B keeps the proportion to A that it has in `prior`. A class without samples keeps all of `prior`.
EngineCost fit(std::span<const SealSample> samples, double leastSetUp, const EngineCost& prior);

}  // namespace hushring::tuning
