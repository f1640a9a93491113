// A launching thread that is stuck in the driver.
#include <random>

#include "fake_port.h"

namespace hushring::escort {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Rescue = EscortFixture;

TEST_F(Rescue, DismissesAfterItsTicksAndAnotherWorkerFollowsTheKernel) {
  thread.entersApi();
  thread.beforeLaunch(lane, nccl);
  port.takeCalls();
  stayStuck(Escort::kRescueTicks - 1);
  EXPECT_EQ(port.workersOnDuty(), 1U);
  stayStuck(1);
  EXPECT_EQ(port.workersOnDuty(), 0U);
  EXPECT_THAT(port.takeCalls(), IsEmpty());
  thread.afterLaunch();
  EXPECT_THAT(port.takeCalls(), ElementsAre("worker on 1"));
  EXPECT_EQ(port.workersOnDuty(), 1U);
}

TEST_F(Rescue, WaitsWhileAProxyIsAwake) {
  thread.entersApi();
  launch(lane);
  escort.proxyWakes();
  stayStuck(1000);
  EXPECT_EQ(port.workersOnDuty(), 1U);
  escort.proxySleeps();
  stayStuck();
  EXPECT_EQ(port.workersOnDuty(), 0U);
}

TEST_F(Rescue, BehindAGraphWaitsUntilTheStreamHasReachedTheKernel) {
  capture(lane);
  thread.entersApi();
  launch(lane);
  stayStuck(1000);
  EXPECT_EQ(port.workersOnDuty(), 1U);
  port.runHostFunctions();
  stayStuck();
  EXPECT_EQ(port.workersOnDuty(), 0U);
}

TEST_F(Rescue, LeavesALongGroupAlone) {
  thread.entersApi();
  for (int i = 0; i < 100; ++i) {
    launch(lane);
    stayStuck(Escort::kRescueTicks - 1);
  }
  EXPECT_EQ(port.workers.size(), 1U);
  EXPECT_EQ(port.workersOnDuty(), 1U);
}

TEST_F(Rescue, LeavesASignalledWorkerAlone) {
  collective(lane);
  stayStuck(1000);
  EXPECT_EQ(port.workersOnDuty(), 1U);
}

TEST_F(Rescue, SignalThatComesAfterADismissalDoesNotSpoilTheWord) {
  thread.entersApi();
  launch(lane);
  port.duringCall = [&] { stayStuck(), port.letWorkersLeave(); };
  thread.leavesApi();
  EXPECT_THAT(port.workers, IsEmpty());
  port.runHostFunctions();
  for (const EndWord& word : words) EXPECT_EQ(word.ended, 0U);
}

// Every call may block for any time, and the GPU may move on at any moment.
TEST(RescueProperty, EveryKernelGetsAWorkerAndEveryWorkerLeaves) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    FakePort port;
    port.noting = false;
    std::array<EndWord, 96> words{};
    Escort escort(port, words);
    const std::array lanes = {&escort.open(true), &escort.open(true), &escort.open(false)};
    const auto meddle = [&] {
      for (unsigned ticks = random() % 4 == 0 ? random() % (2 * Escort::kRescueTicks) : 0; ticks > 0; --ticks) {
        escort.inspect();
      }
      if (random() % 3 == 0) port.runHostFunctions();
      if (random() % 3 == 0) port.letWorkersLeave();
    };
    port.duringCall = meddle;

    LaunchingThread thread;
    for (int group = 0; group < 100; ++group) {
      const bool blocking = random() % 2;
      if (blocking) thread.entersApi();
      for (unsigned kernels = 1 + random() % 4; kernels > 0; --kernels) {
        Lane& lane = *lanes[random() % lanes.size()];
        thread.beforeLaunch(lane, streamNumber(99));
        ASSERT_EQ(lane.state(), Lane::State::kGuarding);
        meddle();
        thread.afterLaunch();
        ASSERT_EQ(lane.state(), Lane::State::kGuarding);
        ASSERT_GT(port.workersOnDuty(), 0U);
        meddle();
        thread.postedProxyWork();
      }
      if (blocking) thread.leavesApi();
      ASSERT_FALSE(escort.inspect().busy);
    }
    port.runHostFunctions();
    port.letWorkersLeave();
    ASSERT_THAT(port.workers, IsEmpty());
    ASSERT_THAT(port.failures, IsEmpty());
    ASSERT_FALSE(escort.workerExpected());
    for (size_t i = 0; i < words.size(); ++i) ASSERT_EQ(words[i].ended, 0U);
  }
}

}  // namespace
}  // namespace hushring::escort
