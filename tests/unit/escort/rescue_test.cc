// A launching thread that is stuck in the driver.
#include <random>

#include "unit/escort/fake_cuda.h"

namespace hushring::escort {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Rescue = EscortFixture;

TEST_F(Rescue, DismissesAfterItsTicksAndAnotherWorkerFollowsTheKernel) {
  thread.entersApi();
  thread.beforeLaunch(commState, nccl);
  cuda.takeCalls();
  stayStuck(Escort::kRescueTicks - 1);
  EXPECT_EQ(cuda.workersOnDuty(), 1U);
  stayStuck(1);
  EXPECT_EQ(cuda.workersOnDuty(), 0U);
  EXPECT_THAT(cuda.takeCalls(), IsEmpty());
  thread.afterLaunch();
  EXPECT_THAT(cuda.takeCalls(), ElementsAre("worker on 1"));
  EXPECT_EQ(cuda.workersOnDuty(), 1U);
}

TEST_F(Rescue, WaitsWhileAProxyIsAwake) {
  thread.entersApi();
  launch(commState);
  escort.proxyWakes();
  stayStuck(1000);
  EXPECT_EQ(cuda.workersOnDuty(), 1U);
  escort.proxySleeps();
  stayStuck();
  EXPECT_EQ(cuda.workersOnDuty(), 0U);
}

TEST_F(Rescue, BehindAGraphWaitsUntilTheStreamHasReachedTheKernel) {
  capture(commState);
  thread.entersApi();
  launch(commState);
  stayStuck(1000);
  EXPECT_EQ(cuda.workersOnDuty(), 1U);
  cuda.runHostFunctions();
  stayStuck();
  EXPECT_EQ(cuda.workersOnDuty(), 0U);
}

TEST_F(Rescue, LeavesALongGroupAlone) {
  thread.entersApi();
  for (int i = 0; i < 100; ++i) {
    launch(commState);
    stayStuck(Escort::kRescueTicks - 1);
  }
  EXPECT_EQ(cuda.workers.size(), 1U);
  EXPECT_EQ(cuda.workersOnDuty(), 1U);
}

TEST_F(Rescue, LeavesASignalledWorkerAlone) {
  collective(commState);
  stayStuck(1000);
  EXPECT_EQ(cuda.workersOnDuty(), 1U);
}

TEST_F(Rescue, SignalThatComesAfterADismissalDoesNotSpoilTheWord) {
  thread.entersApi();
  launch(commState);
  cuda.duringCall = [&] { stayStuck(), cuda.letWorkersLeave(); };
  thread.leavesApi();
  EXPECT_THAT(cuda.workers, IsEmpty());
  cuda.runHostFunctions();
  for (const EndWord& word : words) EXPECT_EQ(word.ended, 0U);
}

// Every call may block for any time, and the GPU may move on at any moment.
TEST(RescueProperty, EveryKernelGetsAWorkerAndEveryWorkerLeaves) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    FakeCuda cuda;
    cuda.noting = false;
    std::array<EndWord, 96> words{};
    Escort escort(cuda, words);
    const std::array commStates = {&escort.open(true), &escort.open(true), &escort.open(false)};
    const auto meddle = [&] {
      for (unsigned ticks = random() % 4 == 0 ? random() % (2 * Escort::kRescueTicks) : 0; ticks > 0; --ticks) {
        escort.inspect();
      }
      if (random() % 3 == 0) cuda.runHostFunctions();
      if (random() % 3 == 0) cuda.letWorkersLeave();
    };
    cuda.duringCall = meddle;

    LaunchingThread thread;
    for (int group = 0; group < 100; ++group) {
      const bool blocking = random() % 2;
      if (blocking) thread.entersApi();
      for (unsigned kernels = 1 + random() % 4; kernels > 0; --kernels) {
        CommState& commState = *commStates[random() % commStates.size()];
        thread.beforeLaunch(commState, streamNumber(99));
        ASSERT_EQ(commState.state(), CommState::State::kGuarding);
        meddle();
        thread.afterLaunch();
        ASSERT_EQ(commState.state(), CommState::State::kGuarding);
        ASSERT_GT(cuda.workersOnDuty(), 0U);
        meddle();
        thread.postedProxyWork();
      }
      if (blocking) thread.leavesApi();
      ASSERT_FALSE(escort.inspect().busy);
    }
    cuda.runHostFunctions();
    cuda.letWorkersLeave();
    ASSERT_THAT(cuda.workers, IsEmpty());
    ASSERT_THAT(cuda.failures, IsEmpty());
    ASSERT_FALSE(escort.workerExpected());
    for (size_t i = 0; i < words.size(); ++i) ASSERT_EQ(words[i].ended, 0U);
  }
}

}  // namespace
}  // namespace hushring::escort
