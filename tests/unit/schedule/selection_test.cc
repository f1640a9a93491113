#include "coll/schedule/selection.h"

#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "harness/native/schedule_checker.h"

namespace hushring::testing {
namespace {

using enum Algorithm;
using enum Collective;
using ::testing::ElementsAre;

constexpr LinkCost kFastLink{5, 50};

Method choose(uint64_t bytes, const Layout& layout, const Profile& profile = {}, Algorithm algorithm = kAuto) {
  return chooseMethod({kAllreduce, bytes}, 1, algorithm, layout, profile, kFastLink);
}

TEST(Selection, TwoRanksExchangeAShortVectorOnce) {
  for (const Layout& layout : {makeLayout(2, 1), makeLayout(1, 2)}) {
    std::vector<Step::Kind> kinds;
    for (const Step& step : makeSchedule({kAllreduce, 16}, choose(16, layout), layout, 1).steps) {
      kinds.push_back(step.kind);
    }
    EXPECT_THAT(kinds, ElementsAre(Step::Kind::kSend, Step::Kind::kReceive, Step::Kind::kReduce));
  }
}

TEST(Selection, EveryRankLeadsForLongVectorsAndOneForShort) {
  const Layout layout = makeLayout(12, 8);
  EXPECT_EQ(leadersOf(choose(64 << 20, layout)), 8);
  EXPECT_EQ(leadersOf(choose(8, layout)), 1);
}

TEST(Selection, RanksThatShareACoreLeaveShortVectorsToOneLeader) {
  const Layout layout = makeLayout(2, 2);
  const Profile crowded = Profile::parse(Profile{.nodeCores = 1}.json(), "it"), roomy{.nodeCores = 2};
  const auto methodFor = [&](uint64_t bytes, const Profile& profile) {
    return chooseMethod({kAllreduce, bytes / 4}, 4, kAuto, layout, profile, {20, 1.25});
  };
  for (uint64_t bytes = 16; bytes <= 64 << 20; bytes *= 4) {
    EXPECT_EQ(methodFor(bytes, roomy), methodFor(bytes, {})) << bytes;
    EXPECT_EQ(methodFor(bytes, crowded), bytes <= 16 << 10 ? Method{kSlRd} : methodFor(bytes, roomy)) << bytes;
  }
  EXPECT_EQ(methodFor(16, roomy).algorithm, kRd);
  EXPECT_EQ(leadersOf(methodFor(16 << 10, roomy)), 2);
}

TEST(Selection, BroadcastsByATreeThenByAChain) {
  const auto algorithmFor = [](uint64_t bytes) {
    return chooseMethod({kBroadcast, bytes}, 1, kAuto, makeLayout(16, 2), {}, kFastLink).algorithm;
  };
  EXPECT_EQ(algorithmFor(64), kBruck);
  EXPECT_EQ(algorithmFor(64 << 20), kMlRing);
}

TEST(Selection, GivesSoundMethodsAndAutoIsNeverPredictedSlower) {
  std::mt19937 random(1);
  for (uint32_t seed = 0; seed < 120; ++seed) {
    const uint32_t nodes = 1 + random() % 30;
    const Layout layout = makeLayout(nodes, 1 + random() % 3, Shape(seed % 3), seed);
    Problem problem{Collective(seed % 5), seed % 5 == 4 ? 0 : random() % 40, {}, 0, seed % 2 == 0};
    if (seed % 5 == 1 || seed % 5 == 2) problem.counts.assign(layout.ranks(), 1);
    const size_t elementBytes = size_t{1} << random() % 24;
    const auto timeOf = [&](Algorithm algorithm) {
      const Method method = chooseMethod(problem, elementBytes, algorithm, layout, {}, kFastLink);
      if (problem.collective == kAllreduce && problem.count != 0 && algorithm != kAuto) {
        EXPECT_EQ(method.algorithm, algorithm);
      }
      if (algorithm == kAuto || algorithm == kBruck) {
        EXPECT_EQ(faultIn(problem, schedulesOf(problem, method, layout)), "") << describe(problem, method, layout);
      }
      return predictMicroseconds(problem, elementBytes, method, layout, {}, kFastLink);
    };
    const double best = timeOf(kAuto);
    for (size_t i = 1; i < kAlgorithmNames.size(); ++i) EXPECT_LE(best, timeOf(Algorithm(i)) * 1.000001);
  }
}

TEST(Selection, ASlowLinkIsSharedByTheLeaders) {
  const double time =
      predictMicroseconds({kAllreduce, 125'000'000}, 1, {kMlRing, 2}, makeLayout(2, 2), {}, {20, 0.125});
  EXPECT_NEAR(time, 1e6, 0.1e6);
}

TEST(Selection, InterpolatesMeasuredExchanges) {
  Profile profile;
  profile.rank.reduceRate = 1e9;
  profile.exchanges = {{1, {{100, 10}, {300, 30}}}, {3, {{100, 20}, {300, 60}}}};
  const auto timeOf = [&](uint32_t nodes, uint64_t bytes) {
    return predictMicroseconds({kAllreduce, bytes}, 1, {kBruck, 1, true, {nodes}}, makeLayout(nodes, 1), profile,
                               kFastLink);
  };
  EXPECT_NEAR(timeOf(2, 1), 10, 1e-6);
  EXPECT_NEAR(timeOf(2, 200), 20, 1e-6);
  EXPECT_NEAR(timeOf(2, 600), 60, 1e-6);
  EXPECT_NEAR(timeOf(3, 200), 30, 1e-6);
  EXPECT_NEAR(timeOf(7, 100), 40, 1e-6);
}

TEST(Selection, MeasuredExchangesDecideTheFactors) {
  const auto factorsWith = [](double timeOfSeven) {
    Profile profile;
    profile.exchanges = {{1, {{1024, 10}}}, {7, {{1024, timeOfSeven}}}};
    return choose(8, makeLayout(64, 1), profile, kBruck).bruckFactors;
  };
  EXPECT_THAT(factorsWith(11), ElementsAre(8, 8));
  EXPECT_THAT(factorsWith(200), ElementsAre(2, 2, 2, 2, 2, 2));
}

TEST(Selection, AMeasuredWinnerHoldsNearItsSizeOnItsLayout) {
  Profile profile;
  profile.bestAllreduces = {{4, 8, 1000, kRing}, {4, 8, 4000, kBruck, 2, false, {3}}};
  const Layout layout = makeLayout(4, 2), lopsided(std::vector<uint32_t>{0, 0, 0, 0, 0, 1, 2, 3});
  EXPECT_EQ(choose(1900, layout, profile), Method{kRing});
  EXPECT_EQ(choose(2100, layout, profile), (Method{kBruck, 2, false, {3}}));
  EXPECT_EQ(choose(1000, layout, profile, kSlA).algorithm, kSlA);
  EXPECT_EQ(choose(100, layout, profile), choose(100, layout));
  EXPECT_EQ(choose(1000, makeLayout(2, 4), profile), choose(1000, makeLayout(2, 4)));
  EXPECT_EQ(choose(4000, lopsided, profile), choose(4000, lopsided));
}

TEST(Selection, MeasurementsSurviveTheProfileFile) {
  Profile written;
  written.rank.copyRate = 1.0 / 3;
  written.exchanges = {{1, {{16, 7.5}, {1 << 20, 400}}}, {3, {{16, 9}}}};
  written.bestAllreduces = {{4, 8, 16, kRd}, {4, 8, 4096, kBruck, 2, true, {2, 3}}};
  const Profile read = Profile::parse(written.json(), "it");
  EXPECT_EQ(read.rank.copyRate, written.rank.copyRate);
  EXPECT_EQ(read.exchanges, written.exchanges);
  EXPECT_EQ(choose(4096, makeLayout(4, 2), read), (Method{kBruck, 2, true, {2, 3}}));
}

TEST(Selection, BadMeasurementsAreNamed) {
  const std::string row = R"("best_allreduces": [{"nodes": 2, "ranks": 4, "bytes": 8, "algorithm": )";
  const std::pair<std::string, std::string> cases[] = {
      {R"("exchanges": 3)", "/exchanges must be a list"},
      {R"("exchanges": [3])", "/exchanges/0/peers is missing"},
      {R"("exchanges": [{"peers": 1, "bytes": 1.5, "us": 1}])", "/exchanges/0/bytes is 1.5"},
      {row + R"("auto"}])", "/best_allreduces/0/algorithm is \"auto\""},
      {row + R"("bruck", "leaders": 3}])", "leaders is 3, but must be a whole number from 1 to 2"},
      {row + R"("bruck", "factors": [2, 1]}])", "/factors/1 is 1"},
  };
  for (const auto& each : cases) {
    EXPECT_THAT([&] { Profile::parse("{\"version\": 1, " + each.first + "}", "it"); },
                ::testing::ThrowsMessage<Error>(::testing::HasSubstr(each.second)));
  }
}

}  // namespace
}  // namespace hushring::testing
