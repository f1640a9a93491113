#include "tune/fit.h"

#include <gtest/gtest.h>

#include <functional>
#include <random>

namespace hushring::tuning {
namespace {

const EngineCost kPrior = Profile().host;

template <class Time>
std::vector<SealSample> sample(unsigned width, Time time) {
  std::vector<SealSample> samples;
  for (const uint64_t kib : {1, 8, 32, 64, 96, 128, 256, 288, 448, 512}) {
    for (unsigned ways = 1; ways <= width; ways *= 2) samples.push_back({kib << 10, ways, time(kib << 10, ways)});
  }
  return samples;
}

EngineCost randomCost(std::mt19937& random) {
  const auto between = [&](double least, double most) { return std::uniform_real_distribution(least, most)(random); };
  EngineCost cost;
  for (SealCost& each : cost.classes) {
    each = {between(1, 10), between(1, 20)};
    each.addedRate = each.firstRate * between(0.1, 1);
  }
  return cost;
}

TEST(Fit, RecoversTheParametersOfExactTimes) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 50; ++trial) {
    const EngineCost truth = randomCost(random);
    const EngineCost found = fit(sample(8, std::bind_front(&EngineCost::microseconds, truth)), 0, kPrior);
    for (size_t i = 0; i < truth.classes.size(); ++i) {
      EXPECT_NEAR(found.classes[i].setUp, truth.classes[i].setUp, 0.6);
      EXPECT_NEAR(found.classes[i].firstRate / truth.classes[i].firstRate, 1, 0.01);
      EXPECT_NEAR(found.classes[i].addedRate / truth.classes[i].addedRate, 1, 0.02);
    }
  }
}

TEST(Fit, PredictsUnseenSizesDespiteNoise) {
  std::mt19937 random(2);
  std::uniform_real_distribution noise(0.95, 1.05);
  for (int trial = 0; trial < 50; ++trial) {
    const EngineCost truth = randomCost(random);
    const auto noisy = [&](uint64_t bytes, unsigned ways) { return truth.microseconds(bytes, ways) * noise(random); };
    const EngineCost found = fit(sample(8, noisy), 0, kPrior);
    for (const uint64_t kib : {16, 192, 384}) {
      EXPECT_NEAR(found.microseconds(kib << 10, 3) / truth.microseconds(kib << 10, 3), 1, 0.05);
    }
  }
}

TEST(Fit, KeepsThePriorWhereNothingWasMeasured) {
  const std::vector<SealSample> samples = {{1000, 1, 2}, {21000, 1, 4}};
  const EngineCost found = fit(samples, 0, kPrior);
  EXPECT_NEAR(found.classes[0].firstRate, 10, 1e-9);
  EXPECT_NEAR(found.classes[0].addedRate / 10, kPrior.classes[0].addedRate / kPrior.classes[0].firstRate, 1e-9);
  EXPECT_EQ(found.classes[2].firstRate, kPrior.classes[2].firstRate);
}

TEST(Fit, AnyTimesGiveAProfileThatLoads) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    const auto wild = [&](uint64_t, unsigned) { return std::lognormal_distribution(3.0, trial % 4 + 1e-9)(random); };
    const Profile profile{.host = fit(sample(1 + trial % 3, wild), 0.5, kPrior)};
    for (const SealCost& cost : Profile::parse(profile.json(), "the fit").host.classes) {
      EXPECT_GE(cost.setUp, 0.5);
      EXPECT_LE(cost.addedRate, cost.firstRate);
    }
  }
}

}  // namespace
}  // namespace hushring::tuning
