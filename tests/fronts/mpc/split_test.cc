#include "mpc/split.h"

#include <gtest/gtest.h>

#include <bit>
#include <random>

TEST(Split, AStepTakesTheSumsAndThenTheSlowestStageOfEachDirection) {
  const std::vector<Microseconds> layers = {{5, 1}, {1, 2}, {1, 7}};
  EXPECT_EQ(stepTime({layers, layers}, {0, 1, 3}, 4), 7 + 10 + 3 * (5 + 9));
}

TEST(Split, OneMicrobatchWantsTheFastGpuAndManyWantBalance) {
  const Times times = {std::vector<Microseconds>(6, {2, 2}), std::vector<Microseconds>(6, {3, 3})};
  EXPECT_EQ(bestSplit(times, 1), (Split{0, 5, 6}));
  EXPECT_EQ(bestSplit(times, 8), (Split{0, 4, 6}));
}

TEST(Split, NoSetOfCutsIsFaster) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 200; ++trial) {
    const int layers = 1 + random() % 8, stages = 1 + random() % layers, microbatches = 1 + random() % 8;
    Times times(stages, std::vector<Microseconds>(layers));
    for (auto& gpu : times) {
      for (Microseconds& layer : gpu) layer = {static_cast<long>(random() % 100), static_cast<long>(random() % 100)};
    }
    long least = LONG_MAX;
    for (unsigned cuts = 0; cuts < 1U << (layers - 1); ++cuts) {
      if (std::popcount(cuts) != stages - 1) continue;
      Split split = {0};
      for (int layer = 1; layer <= layers; ++layer) {
        if (layer == layers || cuts >> (layer - 1) & 1) split.push_back(layer);
      }
      least = std::min(least, stepTime(times, split, microbatches));
    }
    ASSERT_EQ(stepTime(times, bestSplit(times, microbatches), microbatches), least) << "trial " << trial;
  }
}
