// What the escort enqueues for a launch, how large its workers are, and what it tells them.
#include <random>
#include <set>

#include "unit/escort/fake_cuda.h"

namespace hushring::escort {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

using Launching = EscortFixture;

TEST_F(Launching, TakesFourCallsAndAllBeforeNcclsKernel) {
  EXPECT_EQ(commState.beforeLaunch(nccl), 1);
  EXPECT_THAT(cuda.takeCalls(), ElementsAre("query", "marker 1 on 99", "wait for 1 on 1", "worker on 1"));
  commState.afterLaunch();
  commState.operationStarts(1);
  commState.operationStops(1);
  EXPECT_THAT(cuda.takeCalls(), IsEmpty());
  EXPECT_EQ(launch(commState), 2);
}

TEST_F(Launching, SkipsCommunicatorsThatCanGiveTheEngineNoWork) {
  CommState &local = escort.open(8, false), &split = escort.open(9, true);
  EXPECT_EQ(launch(local), kUnknownLaunch);
  EXPECT_NE(launch(split), kUnknownLaunch);
  const Escort::Use throughNics{8, 0, 50};
  escort.add(throughNics);
  EXPECT_NE(launch(local), kUnknownLaunch);
  escort.drop(throughNics);
  escort.drop(kUse);
  cuda.takeCalls();
  for (CommState* each : {&commState, &local, &split}) launch(*each);
  EXPECT_THAT(cuda.takeCalls(), IsEmpty());
}

TEST_F(Launching, InAGraphTheWorkerIsABranchWithABound) {
  cuda.captures[nccl] = 1;
  EXPECT_EQ(launch(commState), kUnknownLaunch);
  EXPECT_THAT(cuda.takeCalls(), ElementsAre("query", "stream", "marker 0 on 99", "2 after 99", "worker on 2",
                                            "marker 1 on 99", "99 after 2"));
  EXPECT_EQ(cuda.lastExit.lingerNanoseconds, 250'000'000);
  // Stream 2 is still part of the first capture.
  cuda.captures[nccl] = 2;
  launch(commState);
  EXPECT_THAT(cuda.takeCalls(), testing::Contains("worker on 3"));

  escort.setPolicy({.inGraphs = false});
  launch(commState);
  EXPECT_THAT(cuda.takeCalls(), ElementsAre("query"));
}

TEST_F(Launching, AFailedCallCostsOnlyThatWorker) {
  cuda.duringCall = [] { throw Error(Error::kCuda, "no luck"); };
  EXPECT_EQ(launch(commState), kUnknownLaunch);
  cuda.duringCall = [] {};
  EXPECT_NE(launch(commState), kUnknownLaunch);
  EXPECT_THAT(cuda.failures, IsEmpty());
}

TEST_F(Launching, ACommunicatorBeyondTheLimitIsRefusedUntilOneCloses) {
  escort.open(8, true);
  CommState& last = escort.open(9, true);
  EXPECT_THROW(escort.open(10, true), Error);
  const uint32_t queued = launch(last);
  escort.close(last);
  EXPECT_TRUE(comesAfter(words[2].launches.reached, queued));
  EXPECT_EQ(&escort.open(10, true), &last);
  EXPECT_TRUE(comesAfter(launch(last), words[2].launches.reached));
}

TEST_F(Launching, WorkersAreSizedByTheBytesAndTheLinks) {
  const auto blocksFor = [&](uint64_t bytes) { return launch(commState, bytes), cuda.lastBlocks; };
  EXPECT_EQ(blocksFor(64), 1);
  EXPECT_EQ(blocksFor(64 << 10), 1);
  EXPECT_EQ(blocksFor(512 << 10), 8);
  EXPECT_EQ(blocksFor(0), 8) << "a further kernel of the same group";
  EXPECT_EQ(blocksFor(1 << 30), 28);
  escort.add({7, 0, 50});
  EXPECT_EQ(blocksFor(1 << 30), 28) << "the same link again";
  escort.add({7, 1, 50});
  EXPECT_EQ(blocksFor(1 << 30), 33) << "a quarter of the GPU";
  for (const size_t interface : {0, 0, 1}) escort.drop({7, interface, 50});
  escort.add({7, 2, 1.25});
  EXPECT_EQ(blocksFor(1 << 30), 1);
  escort.add({7, 3, 0});
  EXPECT_EQ(blocksFor(1 << 30), 16);
}

TEST_F(Launching, PresenceFollowsWhatWorkersReport) {
  EXPECT_EQ(escort.presence(), Presence::kNone);
  const uint32_t first = launch(commState), second = launch(commState);
  for (const auto& [status, presence] :
       {std::pair(0U, Presence::kQueued), std::pair(runningStatus(first), Presence::kRunning),
        std::pair(goneStatus(first), Presence::kQueued), std::pair(goneStatus(second), Presence::kNone)}) {
    *cuda.lastExit.status = status;
    EXPECT_EQ(escort.presence(), presence) << status;
  }
}

TEST_F(Launching, WorkersWaitBrieflyForTheirLaunchOnceOneHasWaitedInVain) {
  const auto millisecondsOfNext = [&](CommState& on) { return launch(on), cuda.lastExit.briefNanoseconds / 1'000'000; };
  EXPECT_EQ(millisecondsOfNext(commState), 100);
  commState.operationStarts(1);
  words[0].status = goneStatus(1);
  EXPECT_EQ(millisecondsOfNext(commState), 100);
  words[0].status = goneStatus(2);  // while NCCL's launch was blocked
  commState.operationStarts(2);
  EXPECT_EQ(millisecondsOfNext(commState), 1);

  CommState& other = escort.open(8, true);
  EXPECT_EQ(millisecondsOfNext(other), 100);
  words[1].status = goneStatus(1);  // the launch used no network
  EXPECT_EQ(millisecondsOfNext(other), 1);
}

struct Dismissing : EscortFixture {
  // The ticks until the second of two launches is released.
  unsigned ticksUntilReleased(const std::function<void()>& meanwhile) {
    words[0].launches.reached = launch(commState);
    const uint32_t queued = launch(commState);
    escort.tick();
    unsigned ticks = 0;
    for (; !comesAfter(words[0].launches.reached, queued) && ticks < 10'000; ++ticks) {
      meanwhile();
      EXPECT_TRUE(escort.tick());
    }
    EXPECT_FALSE(escort.tick());
    return ticks;
  }
};

TEST_F(Dismissing, ComesSoonOnAGpuThatStandsStill) {
  EXPECT_EQ(ticksUntilReleased([] {}), Escort::kGpuStuckTicks);
}

TEST_F(Dismissing, ComesLateWhileDataFlows) {
  EXPECT_EQ(ticksUntilReleased([&] { ++cuda.mailbox.posted; }), Escort::kCommStuckTicks);
}

TEST_F(Dismissing, ComesLateWhileAnotherCommunicatorAdvances) {
  CommState& other = escort.open(8, true);
  EXPECT_EQ(ticksUntilReleased([&] { words[1].launches.reached = launch(other); }), Escort::kCommStuckTicks);
}

TEST_F(Dismissing, NeverComesForALaunchThatHasItsTurn) {
  const uint32_t running = words[0].launches.reached = launch(commState);
  for (unsigned i = 0; i < 2 * Escort::kCommStuckTicks; ++i) EXPECT_FALSE(escort.tick());
  EXPECT_EQ(words[0].launches.reached, running);
}

TEST(OpenOperations, AgreeWithAListAcrossTheWrapOfTheNumbers) {
  std::mt19937 random(16);
  OpenOperations operations;
  std::multiset<uint64_t> open;  // 0 is kUnknownLaunch
  uint64_t newest = 0xffff'f000;
  operations.start(newest);
  operations.stopAll();
  for (int step = 0; step < 50'000; ++step) {
    if (random() % 1000 == 0) {
      operations.stopAll();
      open.clear();
    } else if (open.size() > random() % 20) {
      const auto ending = std::next(open.begin(), random() % open.size());
      operations.stop(*ending);
      open.erase(ending);
    } else if (random() % 50 == 0) {
      operations.start(*open.insert(kUnknownLaunch));
    } else {
      newest += random() % 3;
      newest += static_cast<uint32_t>(newest) == kUnknownLaunch;
      operations.start(*open.insert(newest));
    }
    const uint64_t word = operations.word();
    ASSERT_EQ(static_cast<uint32_t>(word), static_cast<uint32_t>(newest));
    for (uint64_t launch = newest - 40; launch < newest + 3; ++launch) {
      ASSERT_EQ(comesAfter(word >> 32, launch), open.empty() || *open.begin() > launch) << step;
    }
  }
  EXPECT_GT(newest, 0x1'0000'0000);
}

TEST(OpenOperations, IgnoreAStopWithNoStart) {
  OpenOperations operations;
  operations.start(5);
  for (const uint32_t launch : {kUnknownLaunch, 4U, 6U}) operations.stop(launch);
  EXPECT_EQ(operations.word(), uint64_t{5} << 32 | 5);
}

}  // namespace
}  // namespace hushring::escort
