// How long a job waits for a worker.
#include "kernels/helper/patience.h"

#include <gtest/gtest.h>

namespace hushring::helper {
namespace {

using namespace std::chrono_literals;

struct Waiting : testing::Test {
  std::chrono::milliseconds waitOfNextJob(Presence presence) {
    const auto posted = now;
    while (!patience.exhausted(posted, now, claimed, presence)) now += 1ms;
    return std::chrono::duration_cast<std::chrono::milliseconds>(now - posted);
  }

  Patience patience;
  Patience::Clock::time_point now{1h};
  uint64_t claimed = 0;
};

TEST_F(Waiting, IsLongestForAWorkerThatRunsButEndsAllTheSame) {
  EXPECT_EQ(waitOfNextJob(Presence::kRunning), 1s);
  EXPECT_EQ(waitOfNextJob(Presence::kQueued), 100ms);
  EXPECT_EQ(waitOfNextJob(Presence::kNone), 100ms);
}

TEST_F(Waiting, GoesOnWhileWorkersTakeOtherJobs) {
  for (const auto posted = now; now < posted + 5s; now += 50ms) {
    ASSERT_FALSE(patience.exhausted(posted, now, ++claimed, Presence::kNone));
  }
}

TEST_F(Waiting, IsSkippedUntilAWorkerReappearsAndThenBriefForAWhile) {
  patience.noteTakeover(now);
  EXPECT_EQ(waitOfNextJob(Presence::kQueued), 0ms);
  EXPECT_EQ(waitOfNextJob(Presence::kRunning), 1s);
  ++claimed;
  EXPECT_EQ(waitOfNextJob(Presence::kNone), 1ms);
  EXPECT_EQ(waitOfNextJob(Presence::kQueued), 100ms);
  now += 10s;
  EXPECT_EQ(waitOfNextJob(Presence::kNone), 100ms);
}

}  // namespace
}  // namespace hushring::helper
