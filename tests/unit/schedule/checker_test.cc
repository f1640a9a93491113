// The checker must find each kind of fault when one is planted.
#include <gmock/gmock.h>

#include "harness/native/schedule_checker.h"

namespace hushring::testing {
namespace {

using ::testing::HasSubstr;
using Kind = Step::Kind;
using Space = Place::Space;

// Rank 0's steps are send, receive and reduce, twice.
template <class Mutate>
std::string faultAfter(Mutate mutate) {
  const Problem problem{Collective::kAllreduce, 4};
  std::vector<Schedule> schedules = schedulesOf(problem, {Algorithm::kRd}, makeLayout(4, 1));
  mutate(schedules[0].steps);
  return faultIn(problem, schedules);
}

using Steps = std::vector<Step>;

TEST(Checker, FindsBrokenRules) {
  EXPECT_EQ(faultAfter([](Steps&) {}), "");
  EXPECT_THAT(faultAfter([](Steps& s) { s.pop_back(); }), HasSubstr("each input once"));
  EXPECT_THAT(faultAfter([](Steps& s) { s.push_back(s.back()); }), HasSubstr("each input once"));
  EXPECT_THAT(faultAfter([](Steps& s) { s[1].count = 3; }), HasSubstr("expects 3"));
  EXPECT_THAT(faultAfter([](Steps& s) { s[0].peer = 0; }), HasSubstr("names peer 0"));
  EXPECT_THAT(faultAfter([](Steps& s) { s[0].left.offset = 1; }), HasSubstr("out of bounds"));
  EXPECT_THAT(faultAfter([](Steps& s) { s[2].to = {Space::kInput}; }), HasSubstr("writes its input"));
  EXPECT_THAT(faultAfter([](Steps& s) { s[2].left = {Space::kOutput}; }), HasSubstr("unwritten"));
  EXPECT_THAT(faultAfter([](Steps& s) { s[2].to = {Space::kScratch, 1}; }), HasSubstr("partly overlap"));
  EXPECT_THAT(faultAfter([](Steps& s) { s[5].round = 0; }), HasSubstr("backwards"));
  EXPECT_THAT(faultAfter([](Steps& s) { s[3].round = 0; }), HasSubstr("after a local step"));
}

TEST(Checker, FindsAFaultThatShowsOnlyInPlace) {
  EXPECT_THAT(faultAfter([](Steps& s) { s[1].to = s[2].right = {Space::kOutput}; }),
              HasSubstr("in place, has transfers that depend"));
}

TEST(Checker, FindsRanksThatBothSendFirst) {
  const Problem problem{Collective::kAllreduce, 1};
  std::vector<Schedule> schedules = schedulesOf(problem, {Algorithm::kRd}, makeLayout(2, 1));
  for (Schedule& schedule : schedules) schedule.steps[1].round = schedule.steps[2].round = 1;
  EXPECT_THAT(faultIn(problem, schedules), HasSubstr("deadlocks"));
}

TEST(Checker, FindsThatPrefixSumsDifferInOrder) {
  Problem problem{Collective::kAllreduce, 1};
  const auto schedules = schedulesOf(problem, {Algorithm::kBruck, 1, true}, makeLayout(5, 1));
  EXPECT_EQ(faultIn(problem, schedules), "");
  problem.ordered = true;
  EXPECT_THAT(faultIn(problem, schedules), HasSubstr("an order of its own"));
}

TEST(Checker, FindsABroadcastWhoseRootHearsNothing) {
  const Problem problem{Collective::kBroadcast, 5};
  std::vector<Schedule> schedules = schedulesOf(problem, {Algorithm::kBruck}, makeLayout(3, 2));
  for (Schedule& schedule : schedules) std::erase_if(schedule.steps, [](const Step& step) { return step.count == 0; });
  EXPECT_THAT(faultIn(problem, schedules), HasSubstr("before all have begun"));
}

// This also shows that no allreduce has a step that it could do without.
TEST(Checker, MissesNoDroppedOrShiftedStep) {
  const Problem problem{Collective::kAllreduce, 23};
  for (size_t algorithm = 1; algorithm < kAlgorithmNames.size(); ++algorithm) {
    const auto good = schedulesOf(problem, {Algorithm(algorithm), 2}, makeLayout(3, 2));
    for (size_t rank = 0; rank < good.size(); ++rank) {
      for (size_t i = 0; i < good[rank].steps.size(); ++i) {
        auto dropped = good, shifted = good;
        dropped[rank].steps.erase(dropped[rank].steps.begin() + i);
        Step& step = shifted[rank].steps[i];
        ++(step.kind == Kind::kSend ? step.left : step.to).offset;
        EXPECT_NE(faultIn(problem, dropped), "") << kAlgorithmNames[algorithm] << " rank " << rank << " step " << i;
        EXPECT_NE(faultIn(problem, shifted), "") << kAlgorithmNames[algorithm] << " rank " << rank << " step " << i;
      }
    }
  }
}

}  // namespace
}  // namespace hushring::testing
