#include "tune/fit.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace hushring::tuning {
namespace {

constexpr int kProportions = 500;
// Times that do not grow with the size would make the rate infinite.
constexpr double kGreatestRate = 1e4;

// For a fixed B / A the model is a line in x = s / (1 + (t - 1) B / A), so this is weighted linear regression.
SealCost fitLine(std::span<const SealSample> samples, double leastSetUp, double proportion) {
  double w = 0, wx = 0, wy = 0, wxx = 0, wxy = 0;
  for (const SealSample& sample : samples) {
    const double x = 1e-3 * static_cast<double>(sample.bytes) / (1 + proportion * (sample.ways - 1));
    const double y = sample.microseconds, weight = 1 / (y * y);
    w += weight;
    wx += weight * x;
    wy += weight * y;
    wxx += weight * x * x;
    wxy += weight * x * y;
  }
  const double determinant = w * wxx - wx * wx;
  const double intercept = determinant > 1e-9 * w * wxx ? (wxx * wy - wx * wxy) / determinant : 0;
  const double setUp = std::max(std::min(intercept, wy / w), leastSetUp);
  const double rate = 1 / std::max((wxy - setUp * wx) / wxx, 1 / kGreatestRate);
  return {setUp, rate, rate * proportion};
}

double misfit(std::span<const SealSample> samples, const SealCost& cost) {
  double sum = 0;
  for (const SealSample& sample : samples) {
    sum += std::pow(cost.microseconds(static_cast<double>(sample.bytes), sample.ways) / sample.microseconds - 1, 2);
  }
  return sum;
}

SealCost fitClass(std::span<const SealSample> samples, double leastSetUp, const SealCost& prior) {
  if (samples.empty()) return prior;
  SealCost best = fitLine(samples, leastSetUp, prior.addedRate / prior.firstRate);
  if (std::ranges::max(samples, {}, &SealSample::ways).ways == 1) return best;
  for (int step = 0; step <= kProportions; ++step) {
    const SealCost candidate = fitLine(samples, leastSetUp, static_cast<double>(step) / kProportions);
    if (misfit(samples, candidate) < misfit(samples, best)) best = candidate;
  }
  return best;
}

}  // namespace

EngineCost fit(std::span<const SealSample> samples, double leastSetUp, const EngineCost& prior) {
  EngineCost cost;
  for (size_t i = 0; i < cost.classes.size(); ++i) {
    std::vector<SealSample> members;
    std::ranges::copy_if(samples, std::back_inserter(members),
                         [&](const SealSample& sample) { return EngineCost::classOf(sample.bytes) == i; });
    cost.classes[i] = fitClass(members, leastSetUp, prior.classes[i]);
  }
  return cost;
}

}  // namespace hushring::tuning
