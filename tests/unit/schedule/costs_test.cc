// Rounds, sealed elements and scratch, against the table in docs/reference/algorithms.md.
#include <gtest/gtest.h>

#include <bit>
#include <set>

#include "harness/native/schedule_checker.h"

namespace hushring::testing {
namespace {

using enum Algorithm;
using enum Collective;

// The most of any rank.
struct Costs {
  uint64_t rounds = 0, roundsBetweenNodes = 0, sealed = 0, scratch = 0, copied = 0;
};

Costs costsOf(const Problem& problem, const Method& method, const Layout& layout) {
  Costs most;
  for (uint32_t rank = 0; rank < layout.ranks(); ++rank) {
    const Schedule schedule = makeSchedule(problem, method, layout, rank);
    std::set<uint32_t> between;
    uint64_t sealed = 0, copied = 0;
    for (const Step& step : schedule.steps) {
      if (step.kind == Step::Kind::kCopy) copied += step.count;
      if (step.kind != Step::Kind::kSend || layout.nodeOf(step.peer) == layout.nodeOf(rank)) continue;
      between.insert(step.round);
      sealed += step.count;
    }
    most = {std::max<uint64_t>(most.rounds, schedule.steps.back().round + 1),
            std::max<uint64_t>(most.roundsBetweenNodes, between.size()), std::max(most.sealed, sealed),
            std::max(most.scratch, schedule.scratch), std::max(most.copied, copied)};
  }
  return most;
}

TEST(Costs, MatchTheTable) {
  constexpr uint64_t m = 1 << 20;
  for (const uint64_t n : {2, 4, 16}) {
    for (const uint64_t l : {1, 2, 8}) {
      const uint64_t p = n * l, lgP = std::countr_zero(p), lgN = std::countr_zero(n);
      const struct {
        Method method;
        uint64_t rounds, sealed;
      } table[] = {
          {{kRd}, lgP, m * lgN},
          {{kRs}, 2 * lgP, 2 * m / l * (n - 1) / n},
          {{kRing}, 2 * (p - 1), 2 * m * (p - 1) / p},
          {{kSlRd}, lgN, m * lgN},
          {{kSlRs}, 2 * lgN, 2 * m * (n - 1) / n},
          {{kSlA}, lgN, m * (n - 1)},
          {{kMlRd}, lgN, m / l * lgN},
          {{kMlRs}, 2 * lgN, 2 * m / l * (n - 1) / n},
          {{kMlRing}, 2 * (n - 1), 2 * m / l * (n - 1) / n},
          {{kBruck, 0, false, {4}}, (lgN + 1) / 2 * 2, 2 * m / l * (n - 1) / n},
          {{kBruck, 0, true, {2}}, lgN, m / l * lgN},
      };
      for (auto [method, rounds, sealed] : table) {
        method.leaders = l;
        const Layout layout = makeLayout(n, l);
        SCOPED_TRACE(describe({kAllreduce, m}, method, layout));
        const Costs costs = costsOf({kAllreduce, m}, method, layout);
        EXPECT_EQ(isFlat(method.algorithm) ? costs.rounds : costs.roundsBetweenNodes, rounds);
        EXPECT_EQ(costs.sealed, sealed);
        if (method.algorithm == kSlA) continue;
        EXPECT_EQ(costs.copied, 0);
        EXPECT_LE(costs.scratch, 2 * m);
      }
    }
  }
}

TEST(Costs, RingAndLongBruckStayWithinTheBoundOnAnyNumberOfNodes) {
  for (uint32_t nodes = 2; nodes <= 24; ++nodes) {
    for (const Method& method : {Method{kMlRing, 3}, Method{kBruck, 3, false, {3, 2}}}) {
      EXPECT_LE(costsOf({kAllreduce, 300'000}, method, makeLayout(nodes, 3, Shape::kShuffled)).sealed, 200'000);
    }
  }
}

TEST(Costs, PrefixSumsSendAtMostTwoVectorsAStep) {
  const Costs costs = costsOf({kAllreduce, 1}, {kBruck, 1, true}, makeLayout(167, 1));
  EXPECT_EQ(costs.rounds, 8);
  EXPECT_LE(costs.sealed, 16);
}

TEST(Costs, ARingKeepsThreeBlocksOfScratchAtMost) {
  const Layout layout = makeLayout(20, 1);
  EXPECT_EQ(costsOf({kAllreduce, 20'000}, {kRing}, layout).scratch, 2000);
  EXPECT_EQ(costsOf({kReduceScatter, 0, std::vector<uint64_t>(20, 1000)}, {kRing}, layout).scratch, 3000);
}

TEST(Costs, EachBlockCrossesToEachNodeOnce) {
  const Layout layout = makeLayout(5, 4);
  for (const Collective collective : {kReduceScatter, kAllgather}) {
    for (const Algorithm algorithm : {kMlRing, kBruck}) {
      EXPECT_EQ(costsOf({collective, 0, std::vector<uint64_t>(20, 100)}, {algorithm, 4}, layout).sealed, 400);
    }
  }
  EXPECT_EQ(costsOf({kBroadcast, 400, {}, 7}, {kMlRing, 4}, layout).sealed, 100);
}

}  // namespace
}  // namespace hushring::testing
