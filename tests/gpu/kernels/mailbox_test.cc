// Tickets, the ring, cancelling, recalling, and the ways in which a worker leaves.
#include "kernels/mailbox.h"

#include <atomic>
#include <future>
#include <numeric>
#include <thread>

#include "gpu/kernels/rig.h"

namespace hushring::testing {
namespace {

using namespace std::chrono_literals;

// Plaintext is pinned here, since copies would wait for a live worker.
class Jobs : public ::testing::Test {
 protected:
  static constexpr size_t kStagingSlots = 32, kSmall = 40;

  Jobs() { std::ranges::copy(plain_, pinned_.get()); }

  Chunk small(uint16_t stagingSlot, uint64_t message = 0) const {
    return chunkOf(pinned_.get(), kSmall, stagingSlot, message);
  }
  Chunk large(uint16_t stagingSlot = 0) const { return chunkOf(pinned_.get(), plain_.size(), stagingSlot); }
  Engine::Ticket seal(const Chunk& chunk, unsigned ways = 1) {
    blankStagingSlots(rig_, chunk);
    const auto ticket = engine_.start(Operation::kSeal, *key_, chunk, ways);
    if (!ticket) throw std::runtime_error("the engine is full");
    return *ticket;
  }
  Outcome await(Engine::Ticket ticket) {
    Outcome outcome = Outcome::kPending;
    eventually([&] { return (outcome = engine_.poll(ticket)) != Outcome::kPending; });
    return outcome;
  }
  auto isSealed(const Chunk& chunk) const {
    return same(readStagingSlots(rig_, chunk), sealOnHost(traffic_, chunk, plain_));
  }
  auto isBlank(const Chunk& chunk) const {
    return same(readStagingSlots(rig_, chunk), Buffer(chunk.segments() * kStagingSlotBytes, kGuard));
  }

  std::mt19937_64 random_{3};
  Rig rig_{kStagingSlots};
  DeviceEngine& engine_ = rig_.engine;
  const Buffer plain_ = randomBytes(random_, 8 * kSegmentBytes);
  const PinnedMemory<uint8_t> pinned_ = allocatePinned<uint8_t>(plain_.size());
  const PinnedMemory<EndWord> ends_ = allocatePinned<EndWord>(3);
  const TrafficKey traffic_ = randomKey(random_, Cipher::kAes128Gcm);
  std::unique_ptr<Engine::Key> key_ = engine_.prepare(traffic_);
};

// These run under shuffled schedules too.
using Races = Jobs;

TEST(Construction, SizesThePoolAndTheGrid) {
  const DeviceEngine engine(0, 1 << 20);
  EXPECT_EQ(engine.staging().size(), 31 * kStagingSlotBytes);
  int multiprocessors = 0;
  checkCuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0), "counting SMs");
  EXPECT_EQ(engine.width(), std::clamp(multiprocessors / 8, 1, 20));
  EXPECT_EQ(errorOf([] { DeviceEngine(0, 1000); }),
            "the device engine needs a pool of at least 131584 bytes, not 1000");
  EXPECT_TRUE(errorOf([] { DeviceEngine(1000, 1 << 20); }).starts_with("cudaSetDevice: "));
}

TEST_F(Jobs, BadChunksAreRefused) {
  const auto error = [&](const Chunk& chunk) {
    return errorOf([&] { engine_.start(Operation::kSeal, *key_, chunk, 1); });
  };
  EXPECT_EQ(error(chunkOf(pinned_.get(), 0)), "a chunk of 0 bytes is outside the engine's limits");
  EXPECT_EQ(error(chunkOf(pinned_.get(), 524289)), "a chunk of 524289 bytes is outside the engine's limits");
  EXPECT_EQ(error(large(kStagingSlots - 7)), "staging slot 32 is outside staging");
  EXPECT_EQ(engine_.activity().posted, 0);
}

TEST_F(Jobs, WaitForAWorkerAndShowInTheActivity) {
  const auto ticket = seal(large(), 3);
  EXPECT_EQ(engine_.poll(ticket), Outcome::kPending);
  EXPECT_EQ(engine_.activity().posted, 6) << "a job for each group of three blocks";
  EXPECT_TRUE(engine_.activity().waiting());
  EXPECT_FALSE(engine_.activity().idle());
  rig_.drain();
  EXPECT_FALSE(engine_.activity().waiting());
  EXPECT_TRUE(engine_.activity().idle());
  EXPECT_EQ(engine_.poll(ticket), Outcome::kDone);
  EXPECT_TRUE(isSealed(large()));
}

TEST_F(Jobs, TheEngineIsFullWhenEveryStagingSlotHasATicket) {
  std::vector<Engine::Ticket> tickets(kStagingSlots);
  for (size_t stagingSlot = 0; stagingSlot < kStagingSlots; ++stagingSlot)
    tickets[stagingSlot] = seal(small(stagingSlot));
  EXPECT_FALSE(engine_.start(Operation::kSeal, *key_, small(0), 1));
  rig_.drain();
  for (const auto ticket : tickets) EXPECT_EQ(engine_.poll(ticket), Outcome::kDone);
  EXPECT_EQ(rig_.run(Operation::kSeal, *key_, small(0)), Outcome::kDone);
}

TEST_F(Jobs, AFullRingIsNotOverrunAndStillTakesAWipe) {
  const auto first = seal(small(8));
  blankStagingSlots(rig_, large());
  size_t cancelled = 0;
  for (; const auto ticket = engine_.start(Operation::kSeal, *key_, large(), 4); ++cancelled) {
    ASSERT_TRUE(engine_.cancel(*ticket));
    ASSERT_LT(cancelled, 1000);
  }
  EXPECT_GE(8 * cancelled, 256);
  rig_.drain();
  EXPECT_EQ(engine_.poll(first), Outcome::kDone);
  EXPECT_TRUE(isSealed(small(8)));
  EXPECT_TRUE(isBlank(large()));

  while (const auto ticket = engine_.start(Operation::kSeal, *key_, small(0), 1)) ASSERT_TRUE(engine_.cancel(*ticket));
  key_.reset();
  rig_.drain();
  EXPECT_TRUE(engine_.activity().idle());
  EXPECT_TRUE(isBlank(large()));
}

TEST_F(Jobs, OldTicketsKeepTheirOutcomesWhileTheRingWraps) {
  const auto done = seal(small(0)), late = seal(small(1));
  const auto forged = engine_.start(Operation::kOpen, *key_, small(2), 1);
  while (engine_.activity().posted < 1100) {  // the ring has 512 entries
    std::vector<std::pair<Engine::Ticket, Chunk>> batch;
    for (uint16_t stagingSlot = 3; stagingSlot < kStagingSlots; ++stagingSlot) {
      const Chunk chunk = small(stagingSlot, random_());
      batch.emplace_back(seal(chunk), chunk);
    }
    // Whichever job now has the entry of `late` must not be cancelled with it.
    if (const uint64_t posted = engine_.activity().posted; posted > 513 && posted - batch.size() <= 513) {
      EXPECT_TRUE(engine_.cancel(late));
    }
    rig_.drain();
    std::shuffle(batch.begin(), batch.end(), random_);
    for (const auto& [ticket, chunk] : batch) {
      ASSERT_EQ(engine_.poll(ticket), Outcome::kDone);
      ASSERT_TRUE(isSealed(chunk));
    }
  }
  EXPECT_EQ(engine_.poll(done), Outcome::kDone);
  EXPECT_EQ(engine_.poll(forged.value_or(done)), Outcome::kForged);
}

TEST_F(Jobs, AFailedEngineThrowsItsFirstErrorAndStillCancels) {
  const auto ticket = seal(small(0));
  engine_.fail({Error::kCuda, "stalled"});
  engine_.fail({Error::kInternal, "later"});
  EXPECT_EQ(errorOf([&] { (void)engine_.poll(ticket); }), "stalled");
  EXPECT_EQ(errorOf([&] { seal(small(1)); }), "stalled");
  EXPECT_TRUE(engine_.cancel(ticket));
  rig_.drain();
  EXPECT_TRUE(isBlank(small(0)));
}

TEST_F(Jobs, ASleeperIsWokenByAPostOrAWipeOrOnRequest) {
  const auto wakes = [&](const std::function<void()>& action) {
    auto sleeper = std::async([&, posted = engine_.activity().posted] { engine_.waitForPost(posted); });
    EXPECT_EQ(sleeper.wait_for(20ms), std::future_status::timeout);
    action();
    EXPECT_EQ(sleeper.wait_for(1min), std::future_status::ready);
  };
  wakes([&] { engine_.wake(); });
  wakes([&] { engine_.cancel(seal(small(0))); });
  wakes([&] { key_.reset(); });
}

TEST_F(Races, AWorkerStaysUntilItsEndAndTakesWhatCameBefore) {
  engine_.launchWorker(rig_.stream.get(), ends_[0]);
  EXPECT_EQ(await(seal(small(0))), Outcome::kDone);
  std::this_thread::sleep_for(10ms);
  EXPECT_EQ(cudaStreamQuery(rig_.stream.get()), cudaErrorNotReady);
  const auto last = seal(large(), 4);
  std::atomic_ref(ends_[0].ended) = 1;
  rig_.synchronize();
  EXPECT_EQ(engine_.poll(last), Outcome::kDone);
  EXPECT_TRUE(isSealed(large()));
  EXPECT_EQ(ends_[0].ended, 1);
}

TEST_F(Jobs, ATicketIsRecalledWholeOrNotAtAll) {
  const auto recalled = seal(large(), 4), kept = seal(small(8));
  EXPECT_TRUE(engine_.recall(recalled));
  EXPECT_EQ(engine_.activity().tickets, 1);
  rig_.drain();
  EXPECT_FALSE(engine_.recall(kept));
  EXPECT_EQ(engine_.poll(kept), Outcome::kDone);
  EXPECT_TRUE(isSealed(small(8)));
  EXPECT_TRUE(isBlank(large()));
}

TEST_F(Races, AWorkerWaitsForTheHostToDecideOnARecall) {
  Mailbox mailbox(1);
  const auto claims = allocateOnDevice<Claims>(1);
  checkCuda(cudaMemsetAsync(claims.get(), 0, sizeof(Claims), rig_.stream.get()), "clearing");
  WorkerMemory memory{.claims = claims.get()};
  mailbox.describe(memory);
  for (const uint16_t decision : {kRecalled, uint16_t{0}}) {
    const uint64_t number = mailbox.posted();
    pinned_[0] = 1, pinned_[1] = 2;
    Job job{.plain = &pinned_[0], .bytes = 1, .kind = Job::kArithmetic, .cancelled = kBeingRecalled};
    job.operands = {&pinned_[1], &pinned_[1], Formula::of({})};
    mailbox.post({&job, 1});
    checkCuda(launchWorkerKernel(memory, {}, 1, rig_.stream.get()), "launching a worker");
    EXPECT_TRUE(eventually([&] { return mailbox.hasStarted(number); }));
    std::this_thread::sleep_for(50ms);
    EXPECT_FALSE(mailbox.hasFinished(number));
    std::atomic_ref(const_cast<Job*>(memory.ring)->cancelled) = decision;
    rig_.synchronize();
    EXPECT_EQ(pinned_[0], decision ? 1 : 2);
  }
}

// The numbers are about to wrap.
TEST_F(Races, AWorkerLeavesByWhatItsLaunchHasReachedOrAfterItsBounds) {
  constexpr uint32_t kLaunch = ~0U;
  constexpr uint64_t kNever = 600'000'000'000, kSoon = 1'000'000;
  const auto words = allocatePinned<LaunchWords>(1);
  const auto status = allocatePinned<uint32_t>(1);
  const auto operations = [&](uint32_t begun, uint32_t oldestOpen) {
    std::atomic_ref(words[0].operations) = uint64_t{oldestOpen} << 32 | begun;
  };
  const auto launch = [&](uint64_t linger, uint64_t brief) {
    words[0].reached = kLaunch;
    engine_.launchWorker(rig_.stream.get(), {nullptr, words.get(), kLaunch, 0, linger, brief, status.get()}, 1);
  };
  const auto expectStays = [&] {
    EXPECT_EQ(await(seal(small(0))), Outcome::kDone);
    std::this_thread::sleep_for(100ms);
    EXPECT_EQ(std::atomic_ref(status[0]), runningStatus(kLaunch));
  };
  const auto expectLeaves = [&] {
    rig_.synchronize();
    EXPECT_EQ(std::exchange(status[0], 0), goneStatus(kLaunch));
  };

  operations(kLaunch - 1, kLaunch - 1);  // an earlier launch's late send
  launch(kNever, kSoon);
  expectStays();
  operations(kLaunch + 2, kLaunch);
  expectStays();
  std::atomic_ref(words[0].reached) = kLaunch + 2;
  expectLeaves();
  launch(kSoon, kNever);
  expectLeaves();

  operations(kLaunch - 1, kLaunch + 1000);  // nothing has begun
  launch(kNever, kSoon);
  expectLeaves();
  launch(kNever, kNever);
  expectStays();
  operations(kLaunch + 2, kLaunch + 2);  // only a later launch's are open
  expectLeaves();

  engine_.launchWorker(rig_.stream.get(),
                       {.end = &ends_[0].ended, .launch = kLaunch, .lingerNanoseconds = kSoon, .status = status.get()},
                       1);
  expectLeaves();
}

TEST_F(Races, OneSweeperAtATimeLeavesByItselfAndSaysSo) {
  for (int round = 0; round < 2; ++round) {
    // Queued behind a worker of another engine, the sweeper cannot have left yet.
    Rig other(4, 1);
    other.engine.launchWorker(rig_.stream.get(), other.end[0]);
    const auto ticket = seal(large(), 4);
    EXPECT_TRUE(engine_.launchSweeper(rig_.stream.get()));
    EXPECT_TRUE(engine_.sweeping());
    EXPECT_EQ(engine_.sweeper(), Presence::kQueued);
    EXPECT_FALSE(engine_.launchSweeper(rig_.stream.get()));
    std::atomic_ref(other.end[0].ended) = 1;
    EXPECT_TRUE(eventually([&] { return !engine_.sweeping(); }));
    EXPECT_EQ(engine_.sweeper(), Presence::kNone);
    EXPECT_EQ(engine_.poll(ticket), Outcome::kDone);
    EXPECT_TRUE(isSealed(large()));
    rig_.synchronize();
  }
}

// Launched by hand, to see the counters in device memory.
TEST_F(Races, ManyWorkersMakeRoomAndTheLastStillWorks) {
  constexpr unsigned kWorkers = 9, kBlocks = 4, kGroups = kBlocks * kGroupsPerBlock;
  struct State {
    Claims claims;
    uint32_t departed[kWorkers];
  };
  Mailbox mailbox(1);
  const auto state = allocateOnDevice<State>(1);
  const auto ends = allocatePinned<uint32_t>(kWorkers);
  const auto copy = allocatePinned<State>(1);
  WorkerMemory memory{.claims = &state[0].claims};
  mailbox.describe(memory);
  const auto transfer = [&](State* to, const State* from) {
    checkCuda(cudaMemcpyAsync(to, from, sizeof(State), cudaMemcpyDefault, rig_.stream.get()), "copying the counters");
    rig_.synchronize();
  };
  transfer(state.get(), copy.get());

  std::vector<CudaStream> streams(kWorkers);
  std::ranges::generate(streams, makeUrgentStream);
  for (unsigned i = 0; i < kWorkers; ++i) {
    const WorkerExit exit{.end = &ends[i], .departed = &state[0].departed[i], .clear = &ends[i]};
    checkCuda(launchWorkerKernel(memory, exit, kBlocks, streams[i].get()), "launching a worker");
    const unsigned most = (kWholeWorkers * kBlocks + i) * kGroupsPerBlock;
    EXPECT_TRUE(eventually([&] {
      transfer(copy.get(), state.get());
      const uint32_t resident = copy[0].claims.resident;
      return resident <= most &&
             std::reduce(copy[0].departed, copy[0].departed + kWorkers, resident) == (i + 1) * kGroups;
    })) << copy[0].claims.resident
        << " groups of " << i + 1 << " workers stay";
  }
  EXPECT_EQ(copy[0].departed[0] + copy[0].departed[1], 0) << "two workers stay whole";

  for (unsigned i = 0; i < kWorkers; ++i) {
    const Job job{.kind = Job::kArithmetic, .cancelled = 1};
    mailbox.post({&job, 1});
    EXPECT_TRUE(eventually([&] { return mailbox.activity().idle(); }));
    std::atomic_ref(ends[i]).store(1);
    checkCuda(cudaStreamSynchronize(streams[i].get()), "waiting for a worker");
    EXPECT_EQ(ends[i], 0);
  }
  transfer(copy.get(), state.get());
  EXPECT_EQ(std::reduce(copy[0].departed, copy[0].departed + kWorkers, copy[0].claims.resident), 0);
}

TEST_F(Races, NothingIsWrittenAfterACancelReturns) {
  const LiveWorker worker(engine_, ends_[0]);
  for (int round = 0; round < 12; ++round) {
    const uint64_t first = engine_.activity().posted;
    const auto ticket = seal(large(), 1 + round % 4);
    if (round % 3 != 0) {
      EXPECT_TRUE(eventually([&] { return engine_.activity().claimed > first; }));
    }
    EXPECT_TRUE(engine_.cancel(ticket));
    blankStagingSlots(rig_, large());
    EXPECT_TRUE(eventually([&] { return engine_.activity().idle(); }));
    EXPECT_TRUE(isBlank(large()));
  }
}

TEST_F(Races, ManyThreadsShareSeveralWorkers) {
  constexpr size_t kThreads = 4, kMost = 3 * kSegmentBytes;
  const auto buffers = allocatePinned<uint8_t>(kThreads * kMost);
  const auto roundTrips = [&](size_t thread) {
    std::mt19937_64 random(thread);
    uint8_t* buffer = &buffers[thread * kMost];
    for (int round = 0; round < 12; ++round) {
      const TrafficKey traffic = randomKey(random, kCiphers[round % kCiphers.size()]);
      const auto key = engine_.prepare(traffic);
      const Buffer plain = randomBytes(random, 1 + random() % (kMost >> round % 6));
      const Chunk chunk = chunkOf(buffer, plain.size(), 3 * thread, random());
      const auto run = [&](Operation operation) {
        std::optional<Engine::Ticket> ticket;
        eventually([&] { return (ticket = engine_.start(operation, *key, chunk, 2)).has_value(); });
        return ticket ? await(*ticket) : Outcome::kPending;
      };
      std::ranges::copy(plain, buffer);
      blankStagingSlots(rig_, chunk);
      ASSERT_EQ(run(Operation::kSeal), Outcome::kDone);
      ASSERT_TRUE(same(readStagingSlots(rig_, chunk), sealOnHost(traffic, chunk, plain)));
      std::fill_n(buffer, plain.size(), kGuard);
      ASSERT_EQ(run(Operation::kOpen), Outcome::kDone);
      ASSERT_TRUE(same({buffer, buffer + plain.size()}, plain));
    }
  };

  const LiveWorker first(engine_, ends_[0]);
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (size_t thread = 0; thread < kThreads; ++thread) threads.emplace_back(roundTrips, thread);
  for (int visit = 0; visit < 4; ++visit) {
    const LiveWorker second(engine_, ends_[1]), third(engine_, ends_[2]);
    std::this_thread::sleep_for(20ms);
  }
}

}  // namespace
}  // namespace hushring::testing
