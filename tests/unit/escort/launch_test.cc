// The CUDA calls that each order of NCCL's events leads to.
#include <cstdlib>

#include "unit/escort/fake_cuda.h"

namespace {
thread_local size_t allocations = 0;
}

// Not inlined, or g++ takes free for a mismatch with new.
[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  if (void* const memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace hushring::escort {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Launch = EscortFixture;

TEST_F(Launch, WorkerGoesFirstAndTheSignalWaitsUntilTheThreadLeavesNccl) {
  thread.entersApi();
  thread.beforeLaunch(commState, nccl);
  EXPECT_THAT(cuda.takeCalls(), ElementsAre("query", "1 after 99", "worker on 1"));
  thread.afterLaunch();
  thread.postedProxyWork();
  EXPECT_THAT(cuda.takeCalls(), IsEmpty());
  thread.leavesApi();
  EXPECT_THAT(cuda.takeCalls(), ElementsAre("2 after 99", "host function on 2"));
  EXPECT_EQ(cuda.workersOnDuty(), 1U);
  EXPECT_TRUE(escort.workerExpected());
  finish();
  EXPECT_THAT(cuda.workers, IsEmpty());
  EXPECT_FALSE(escort.workerExpected());
}

TEST_F(Launch, KernelsOfAGroupShareOneWorkerForEachCommunicator) {
  CommState& second = escort.open(true);
  thread.entersApi();
  for (CommState* each : {&commState, &second, &commState, &second, &commState}) launch(*each);
  thread.leavesApi();
  EXPECT_EQ(cuda.workers.size(), 2U);
  EXPECT_EQ(cuda.hostFunctions.size(), 2U);
}

TEST_F(Launch, NonBlockingThreadSignalsOnceTheProxyHasItsWork) {
  thread.beforeLaunch(commState, nccl);
  thread.afterLaunch();
  EXPECT_THAT(cuda.hostFunctions, IsEmpty());
  thread.postedProxyWork();
  EXPECT_EQ(cuda.hostFunctions.size(), 1U);
}

TEST_F(Launch, NonBlockingThreadBehindAGraphSignalsAtOnce) {
  capture(commState);
  thread.beforeLaunch(commState, nccl);
  thread.afterLaunch();
  finish();
  EXPECT_THAT(cuda.takeCalls(), Contains("worker on 1"));
  EXPECT_THAT(cuda.workers, IsEmpty());
}

TEST_F(Launch, ThreadThatEndsEarlyStillSignals) {
  {
    LaunchingThread temporary;
    temporary.beforeLaunch(commState, nccl);
    temporary.afterLaunch();
  }
  EXPECT_EQ(cuda.hostFunctions.size(), 1U);
}

TEST_F(Launch, HostFunctionThatPostsProxyWorkCallsNothing) {
  thread.entersApi();
  launch(commState);
  cuda.takeCalls();
  LaunchingThread().postedProxyWork();
  EXPECT_THAT(cuda.takeCalls(), IsEmpty());
}

TEST_F(Launch, CaptureForksAndJoinsAroundTheKernel) {
  cuda.captures[nccl] = 1;
  thread.entersApi();
  thread.beforeLaunch(commState, nccl);
  EXPECT_THAT(cuda.takeCalls(), ElementsAre("query", "stream", "3 after 99", "worker on 3"));
  stayStuck();
  thread.afterLaunch();
  EXPECT_THAT(cuda.takeCalls(), ElementsAre("write on 99", "99 after 3"));
  thread.leavesApi();
  EXPECT_THAT(cuda.takeCalls(), IsEmpty());
}

TEST_F(Launch, CapturesShareABranchOnlyOneAfterAnother) {
  cuda.captures[nccl] = 1;
  collective(commState);
  collective(commState);
  EXPECT_EQ(cuda.streams, 3U);
  nccl = streamNumber(98);
  cuda.captures[nccl] = 2;
  collective(commState);
  EXPECT_EQ(cuda.streams, 4U);
  cuda.captures = {{nccl, 3}};
  collective(commState);
  EXPECT_EQ(cuda.streams, 4U);
}

TEST_F(Launch, SingleNodeCommunicatorIsEscortedOnlyBesideAMultiNodeOne) {
  CommState& local = escort.open(false);
  collective(local);
  EXPECT_EQ(cuda.workers.size(), 1U);
  escort.close(commState);
  cuda.takeCalls();
  collective(local);
  EXPECT_THAT(cuda.takeCalls(), IsEmpty());
}

TEST_F(Launch, SingleNodeCommunicatorIsEscortedWhileItUsesTheNetwork) {
  escort.close(commState);
  CommState& local = escort.open(false);
  escort.addUser();
  collective(local);
  escort.dropUser();
  collective(local);
  EXPECT_EQ(cuda.workers.size(), 1U);
}

TEST_F(Launch, CommunicatorsComeAndGoWithoutLimitOrGrowth) {
  for (int i = 0; i < 1000; ++i) {
    CommState& brief = escort.open(true);
    capture(brief);
    collective(brief);
    escort.close(brief);
    finish();
  }
  EXPECT_EQ(cuda.streams, 5U);
  EXPECT_EQ(escort.openComms(), 1U);
  EXPECT_THAT(cuda.failures, IsEmpty());
}

TEST_F(Launch, SteadyStateDoesNotAllocate) {
  cuda.noting = false;
  collective(commState);
  finish();
  const size_t before = allocations;
  for (int i = 0; i < 100; ++i) collective(commState), finish();
  EXPECT_GT(before, 0U);
  EXPECT_EQ(allocations, before);
}

TEST_F(Launch, WordIsNotReusedUntilItsWorkerHasGone) {
  for (size_t i = 0; i < words.size(); ++i) collective(commState);
  cuda.runHostFunctions();
  EXPECT_THAT(cuda.failures, IsEmpty());
  collective(commState);
  EXPECT_THAT(cuda.failures, ElementsAre(HasSubstr("more than 16 NCCL launches are unfinished")));
}

TEST_F(Launch, AnyFailedCallFailsTheEngineAndStrandsNoWorker) {
  for (int failing = 0; failing < 5; ++failing) {
    FakeCuda broken;
    Escort doomed(broken, words);
    CommState& on = doomed.open(true);
    int calls = 0;
    broken.duringCall = [&] {
      if (calls++ == failing) throw Error(Error::kCuda, "no luck");
    };
    collective(on);
    broken.letWorkersLeave();
    EXPECT_THAT(broken.failures, ElementsAre(AllOf(HasSubstr("no luck"), HasSubstr("HUSHRING_ENGINE=host"))));
    EXPECT_THAT(broken.workers, IsEmpty()) << failing;
    EXPECT_EQ(on.state(), CommState::State::kIdle);
  }
}

TEST_F(Launch, CommStateWithoutStreamsFailsTheEngineAndLaunchesNothing) {
  cuda.duringCall = [] { throw Error(Error::kCuda, "out of streams"); };
  CommState& broken = escort.open(true);
  cuda.duringCall = [] {};
  collective(broken);
  EXPECT_THAT(cuda.failures, ElementsAre(HasSubstr("out of streams")));
  EXPECT_THAT(cuda.takeCalls(), IsEmpty());
}

}  // namespace
}  // namespace hushring::escort
