// Every collective by every method goes through the checker.
#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "harness/native/schedule_checker.h"

namespace hushring::testing {
namespace {

using enum Algorithm;
using enum Collective;

constexpr Algorithm kNine[] = {kRd, kRs, kRing, kSlRd, kSlRs, kSlA, kMlRd, kMlRs, kMlRing};

void check(const Problem& problem, const Method& method, const Layout& layout) {
  EXPECT_EQ(faultIn(problem, schedulesOf(problem, method, layout)), "") << describe(problem, method, layout);
}

// Draws the parameters that a test leaves open.
class Cases {
 public:
  explicit Cases(uint32_t seed) : random_(seed) {}

  uint32_t between(uint32_t least, uint32_t most) { return least + random_() % (most - least + 1); }

  void checkAllreduces(const Layout& layout, uint64_t count) {
    for (const Algorithm algorithm : kNine) check({kAllreduce, count, {}, 0, true}, method(algorithm, layout), layout);
    checkBrucks(layout, count);
  }

  void checkBrucks(const Layout& layout, uint64_t count) {
    check({kAllreduce, count, {}, 0, true}, method(kBruck, layout), layout);
    for (const bool ordered : {false, true}) {
      check({kAllreduce, count, {}, 0, ordered}, method(kBruck, layout, true), layout);
    }
  }

  void checkOthers(const Layout& layout, Algorithm algorithm, uint32_t leastBlock, uint32_t mostBlock) {
    std::vector<uint64_t> counts(layout.ranks());
    for (uint64_t& count : counts) count = between(leastBlock, mostBlock);
    check({kReduceScatter, 0, counts, 0, true}, method(algorithm, layout), layout);
    check({kAllgather, 0, counts}, method(algorithm, layout), layout);
    checkRooted(layout, algorithm, between(leastBlock, 3 * mostBlock));
  }

  void checkRooted(const Layout& layout, Algorithm algorithm, uint64_t count) {
    check({kBroadcast, count, {}, between(0, layout.ranks() - 1)}, method(algorithm, layout), layout);
    check({kBarrier}, method(algorithm, layout), layout);
  }

 private:
  Method method(Algorithm algorithm, const Layout& layout, bool bruckShort = false) {
    Method method{algorithm, between(1, layout.smallestNode()), bruckShort};
    for (uint32_t left = between(0, 4); left > 0; --left) method.bruckFactors.push_back(between(2, 7));
    return method;
  }

  std::mt19937 random_;
};

class EveryNodeCount : public ::testing::TestWithParam<Shape> {};

TEST_P(EveryNodeCount, UpTo64And167) {
  Cases cases(static_cast<uint32_t>(GetParam()));
  for (uint32_t nodes = 1; nodes <= 167; nodes += nodes < 64 ? 1 : 103) {
    const uint32_t least = cases.between(1, nodes <= 16 ? 4 : GetParam() == Shape::kEven ? 2 : 1);
    const Layout layout = makeLayout(nodes, least, GetParam(), nodes);
    cases.checkAllreduces(layout, cases.between(1, layout.ranks()));
    cases.checkAllreduces(layout, layout.ranks() + cases.between(0, 9));
    for (const Algorithm algorithm : {kMlRing, kBruck}) cases.checkOthers(layout, algorithm, nodes % 2, 2);
  }
}

INSTANTIATE_TEST_SUITE_P(Schedules, EveryNodeCount, ::testing::Values(Shape::kEven, Shape::kUneven, Shape::kShuffled));

TEST(Schedules, HoldOnRandomSmallLayouts) {
  for (uint32_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Cases cases(seed);
    const Layout layout = makeLayout(cases.between(1, 6), cases.between(1, 6), Shape(seed % 3), seed);
    for (const uint32_t count : {0U, cases.between(1, 4), cases.between(1, 99)}) cases.checkAllreduces(layout, count);
    for (const Algorithm algorithm : {kRing, kSlRd, kMlRing, kBruck}) {
      cases.checkOthers(layout, algorithm, 0, cases.between(0, 3));
    }
  }
}

TEST(Schedules, HoldWhenLongVectorsTakeTheTreeWithinANode) {
  for (uint32_t seed = 0; seed < 18; ++seed) {
    Cases cases(seed);
    const Layout layout = makeLayout(1 + seed % 4, 4 + seed / 2, Shape(seed % 3), seed);
    cases.checkAllreduces(layout, 2100 + seed);
    for (const Algorithm algorithm : {kRing, kMlRing, kBruck}) {
      cases.checkOthers(layout, algorithm, 0, 6000 / layout.ranks());
    }
  }
}

TEST(Schedules, PrefixSumsHoldForEveryPrimeAndFactor) {
  for (const uint32_t nodes : {3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 167}) {
    for (uint32_t first = 2; first <= 6; ++first) {
      for (uint32_t rest = 2; rest <= 6; ++rest) {
        check({kAllreduce, 2}, {kBruck, 1, true, {first, rest}}, makeLayout(nodes, 1));
      }
    }
  }
}

void checkLogarithmic(const Layout& layout, uint64_t count) {
  for (const Algorithm algorithm : {kRd, kRs, kSlRd, kSlRs, kMlRd, kMlRs}) {
    check({kAllreduce, count, {}, 0, true}, {algorithm, layout.smallestNode()}, layout);
  }
  Cases cases(layout.ranks());
  cases.checkBrucks(layout, count);
  cases.checkRooted(layout, kBruck, count);
}

void checkQuadratic(const Layout& layout, uint64_t count) {
  for (const Algorithm algorithm : {kRing, kSlA, kMlRing}) {
    check({kAllreduce, algorithm == kSlA ? 1 : count, {}, 0, true}, {algorithm, layout.smallestNode()}, layout);
  }
}

TEST(Schedules, HoldOn1024Nodes) {
  checkLogarithmic(makeLayout(1024, 2), 67);
  checkLogarithmic(makeLayout(1024, 1, Shape::kShuffled), 67);
  checkQuadratic(makeLayout(1024, 1), 67);
  Cases(1).checkOthers(makeLayout(1024, 1), kBruck, 0, 1);
}

TEST(Schedules, HoldOn4096Nodes) { checkLogarithmic(makeLayout(4096, 1), 67); }

TEST(Slow, EveryScheduleHoldsOn1024Nodes) {
  for (const Shape shape : {Shape::kEven, Shape::kUneven, Shape::kShuffled}) {
    const Layout layout = makeLayout(1024, 1, shape);
    checkLogarithmic(layout, 1031);
    checkQuadratic(layout, 1031);
    Cases cases(1);
    for (const Algorithm algorithm : {kMlRing, kBruck}) cases.checkOthers(layout, algorithm, 0, 1);
  }
}

TEST(Slow, EveryScheduleHoldsOn4096Nodes) {
  checkLogarithmic(makeLayout(4096, 2), 1031);
  checkLogarithmic(makeLayout(4096, 1, Shape::kShuffled), 67);
  checkQuadratic(makeLayout(4096, 1), 67);
  Cases(1).checkOthers(makeLayout(4096, 1), kBruck, 0, 1);
}

TEST(Layout, NumbersNodesByTheirFirstRanks) {
  const Layout layout(std::vector<uint32_t>{9, 4, 9, 7, 4, 9});
  EXPECT_EQ(layout.nodes(), 3);
  EXPECT_EQ(layout.nodeOf(3), 2);
  EXPECT_THAT(layout.members(0), ::testing::ElementsAre(0, 2, 5));
  EXPECT_EQ(layout.smallestNode(), 1);
  EXPECT_EQ(layout.largestNode(), 3);
  EXPECT_THROW(Layout{{}}, Error);
}

TEST(Schedules, RefuseWhatDoesNotFit) {
  const auto refuses = [](const Problem& problem, const Method& method, uint32_t rank, const char* cause) {
    EXPECT_THAT([&] { makeSchedule(problem, method, makeLayout(2, 2), rank); },
                ::testing::ThrowsMessage<Error>(::testing::HasSubstr(cause)));
  };
  refuses({kAllgather, 0, {1, 2}}, {}, 0, "2 counts for 4 ranks");
  refuses({kAllgather, 0, {1, UINT64_MAX, 1, 1}}, {}, 0, "elements at most");
  refuses({kBroadcast, 1, {}, 4}, {}, 0, "the root is 4");
  refuses({}, {kAuto}, 0, "other than auto");
  refuses({}, {kMlRd, 3}, 0, "1 to 2 leaders");
  refuses({}, {kMlRd, 0}, 0, "1 to 2 leaders");
  refuses({}, {kBruck, 1, false, {1}}, 0, "at least 2");
  refuses({}, {}, 4, "no rank 4");
}

}  // namespace
}  // namespace hushring::testing
