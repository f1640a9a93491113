// Jobs that no worker takes, or that a worker and the CPU race for, against the host's own results.
#include <gmock/gmock.h>

#include <csignal>

#include "base/counters.h"
#include "engine/hear/host.h"
#include "gpu/escort/helper_program.h"
#include "gpu/kernels/rig.h"
#include "gpu/kernels/watcher.h"
#include "kernels/helper/takeover_engine.h"

namespace hushring::testing {
namespace {

using namespace std::chrono_literals;
using helper::CopyHelper;
using ::testing::HasSubstr;

class Takeover : public ::testing::Test {
 protected:
  static constexpr size_t kBytes = 4 << 20;

  Takeover() { helper_.process().awaitStart(); }

  // Device memory that the helper has mapped.
  uint8_t* onDevice(const Buffer& bytes) {
    uint8_t* const memory = memories_.emplace_back(allocateOnDevice<uint8_t>(bytes.size())).get();
    attachments_.push_back(helper_.attach(memory, bytes.size()));
    store(memory, bytes);
    return memory;
  }
  static void store(uint8_t* to, const Buffer& bytes) {
    checkCuda(cudaMemcpy(to, bytes.data(), bytes.size(), cudaMemcpyDefault), "storing");
    checkCuda(cudaStreamSynchronize(nullptr), "storing");
  }
  static Buffer load(const uint8_t* from, size_t count) {
    Buffer bytes(count);
    checkCuda(cudaMemcpy(bytes.data(), from, count, cudaMemcpyDefault), "loading");
    return bytes;
  }
  Outcome await(std::optional<Engine::Ticket> ticket) {
    if (!ticket) throw std::runtime_error("the engine is full");
    Outcome outcome = Outcome::kPending;
    try {
      eventually([&] { return (outcome = engine_.poll(*ticket)) != Outcome::kPending; });
    } catch (const Error&) {
      EXPECT_TRUE(engine_.cancel(*ticket));
      throw;
    }
    return outcome;
  }
  Outcome run(Operation operation, const Chunk& chunk) { return await(engine_.start(operation, *key_, chunk, 2)); }

  std::mt19937_64 random_{16};
  Rig rig_;
  CopyHelper helper_{helperProgram(), 1min};
  std::vector<DeviceMemory<uint8_t>> memories_;
  std::vector<CopyHelper::Attachment> attachments_{
      helper_.attachHost(rig_.engine.staging().data(), rig_.engine.staging().size())};
  uint8_t* staging_ = rig_.stagingSlot(0);
  helper::TakeoverEngine engine_{
      rig_.engine,
      helper_,
      {[this](const Chunk& chunk, uint32_t i) { return staging_ + chunk.stagingSlots[i] * kStagingSlotBytes; },
       [] { return Presence::kNone; }, [this](const Error& error) { rig_.engine.fail(error); }, 200ms}};
  const TrafficKey traffic_ = randomKey(random_, Cipher::kAes128Gcm);
  const std::unique_ptr<Engine::Key> key_ = engine_.prepare(traffic_);
};

TEST_F(Takeover, SealsAndOpensAnySizeAndAlignmentWithSlotsOnEitherSide) {
  constexpr size_t kMost = kMaxChunkSegments * kSegmentBytes, kMargin = 256;
  uint8_t* const memory = onDevice(Buffer(kMost + 2 * kMargin));
  for (uint8_t* const staging : {staging_, onDevice(Buffer(rig_.engine.staging().size()))}) {
    staging_ = staging;
    for (int round = 0; round < 12; ++round) {
      const Buffer plain = randomBytes(random_, round == 0 ? kMost : 1 + random_() % (kMost >> 3 * (round / 2)));
      const size_t offset = random_() % kMargin;
      Chunk chunk = chunkOf(memory + offset, plain.size(), 3, random_());
      chunk.polled = round % 2;
      const Buffer sealed = sealOnHost(traffic_, chunk, plain);
      const uint64_t before = counted(Counter::kHelperBytes);
      store(chunk.plain, plain);
      store(staging + 3 * kStagingSlotBytes, Buffer(sealed.size(), kGuard));
      ASSERT_EQ(run(Operation::kSeal, chunk), Outcome::kDone);
      ASSERT_TRUE(same(load(staging + 3 * kStagingSlotBytes, sealed.size()), sealed));

      Buffer expected(plain.size() + 2 * kMargin, kGuard);
      store(memory, expected);
      ASSERT_EQ(run(Operation::kOpen, chunk), Outcome::kDone);
      std::ranges::copy(plain, &expected[offset]);
      ASSERT_TRUE(same(load(memory, expected.size()), expected));
      EXPECT_EQ(counted(Counter::kHelperBytes) - before, 2 * plain.size());
    }
  }
}

TEST_F(Takeover, AFlippedBitPublishesNothing) {
  const Buffer plain = randomBytes(random_, 2 * kSegmentBytes + 5), blank(plain.size(), kGuard);
  const Chunk chunk = chunkOf(onDevice(blank), plain.size());
  for (const size_t at : {kSlotTagOffset, kSlotTextOffset + 9, 2 * kStagingSlotBytes + kSlotTextOffset + 4}) {
    writeStagingSlots(rig_, chunk, sealOnHost(traffic_, chunk, plain));
    staging_[at] ^= 1 << random_() % 8;
    EXPECT_EQ(run(Operation::kOpen, chunk), Outcome::kForged);
    EXPECT_TRUE(same(load(chunk.plain, plain.size()), blank));
  }
}

TEST_F(Takeover, AFlagAppearsOnlyWithItsWholeLine) {
  const auto seen = allocatePinned<uint8_t>(kSegmentBytes);
  const auto watching = allocatePinned<uint32_t>(1);
  const Chunk chunk = chunkOf(onDevice(Buffer(kSegmentBytes)), kSegmentBytes);
  for (int round = 0; round < 8; ++round) {
    // As in LL128, whose flag is a small number in 64 bits: its upper half is right from the start.
    Buffer plain = randomBytes(random_, kSegmentBytes);
    for (size_t line = 0; line < plain.size(); line += 128) std::fill_n(&plain[line + 124], 4, kGuard);
    store(chunk.plain, Buffer(kSegmentBytes, kGuard));
    watching[0] = 0;
    checkCuda(launchWatcher(chunk.plain, kSegmentBytes / 128, 0x0101010101010101ULL * kGuard, seen.get(),
                            watching.get(), rig_.stream.get()),
              "launching the watcher");
    EXPECT_TRUE(eventually([&] { return std::atomic_ref(watching[0]) == 1; }));
    writeStagingSlots(rig_, chunk, sealOnHost(traffic_, chunk, plain));
    EXPECT_EQ(run(Operation::kOpen, chunk), Outcome::kDone);
    rig_.synchronize();
    EXPECT_TRUE(same({seen.get(), seen.get() + plain.size()}, plain));
  }
}

TEST_F(Takeover, ComputesInPlaceAndAcrossSlices) {
  using enum Arithmetic::Kind;
  Buffer expected = randomBytes(random_, kBytes);
  uint8_t* const memory = onDevice(expected);
  for (const Arithmetic::Kind kind : {kCopy, kCombine, kDivide, kWiden, kAverage}) {
    const size_t bytes = 4 * (150'000 + random_() % 150'000), to = kind == kCombine ? 0 : kBytes / 3 / 4 * 4;
    const auto in = [&](uint8_t* base) {
      return Arithmetic{kind, DataType::kFloat16, ReduceOp::kAvg, 3, base + to, base, base + kBytes / 3 / 4 * 8, bytes};
    };
    computeOnHost(in(expected.data()));
    ASSERT_EQ(await(engine_.compute(in(memory))), Outcome::kDone);
    ASSERT_TRUE(same(load(memory, kBytes), expected));
  }
}

TEST_F(Takeover, MasksAndUnmasksAndStoresNoForgedTotal) {
  using Kind = hear::Pass::Kind;
  const hear::Keys keys{traffic_, randomKey(random_, traffic_.cipher)};
  const hear::HostKeys hostKeys(keys);
  const auto key = engine_.prepare(keys);
  const Buffer initial = randomBytes(random_, kBytes);
  const auto pinned = allocatePinned<uint8_t>(kBytes);
  attachments_.push_back(helper_.attachHost(pinned.get(), kBytes));
  uint8_t* const elements = onDevice(initial);
  for (uint8_t* const coded : {pinned.get(), onDevice(initial)}) {
    Buffer expectedElements = initial, expectedCoded = initial;
    store(elements, initial);
    store(coded, initial);
    const auto passIn = [](Kind kind, unsigned contributors, uint8_t* plain, uint8_t* rest) {
      const hear::Choice choice = hear::choose(DataType::kFloat32, ReduceOp::kAvg, contributors, {});
      return hear::Pass{kind,
                        choice.format.value_or(hear::Format{}),
                        0,
                        9,
                        2048,
                        70'001,
                        plain,
                        rest,
                        rest + (1 << 20),
                        rest + (3 << 20)};
    };
    // One contribution out of three fails verification, and one out of one passes.
    for (const auto& [kind, contributors] : {std::pair(Kind::kFindExponents, 3),
                                             {Kind::kMask, 3},
                                             {Kind::kUnmask, 3},
                                             {Kind::kMask, 1},
                                             {Kind::kUnmask, 1}}) {
      const bool forged = kind == Kind::kUnmask && contributors == 3;
      const hear::Pass onHost = passIn(kind, contributors, expectedElements.data(), expectedCoded.data());
      ASSERT_EQ(await(engine_.start(passIn(kind, contributors, elements, coded), key.get())),
                forged ? Outcome::kForged : hear::runOnHost(onHost, &hostKeys));
      ASSERT_TRUE(same(load(elements, kBytes), expectedElements));
      ASSERT_TRUE(same(load(coded, kBytes), expectedCoded));
    }
  }
}

TEST_F(Takeover, GoesOnPastAFullMailboxAndAWorkerThatComesLateDoesNoHarm) {
  const Buffer plain = randomBytes(random_, 40);
  Chunk chunk = chunkOf(onDevice(plain), plain.size());
  for (int round = 0; round < 600; ++round) {
    const TrafficKey traffic =
        round % 10 ? traffic_ : randomKey(random_, round % 20 ? Cipher::kAes256Gcm : Cipher::kChaCha20Poly1305);
    const auto fresh = round % 10 ? nullptr : engine_.prepare(traffic);
    ++chunk.message;
    blankStagingSlots(rig_, chunk);
    ASSERT_EQ(await(engine_.start(Operation::kSeal, fresh ? *fresh : *key_, chunk, 1)), Outcome::kDone);
    ASSERT_TRUE(same(readStagingSlots(rig_, chunk), sealOnHost(traffic, chunk, plain)));
  }
  EXPECT_LT(rig_.engine.activity().posted, 600);
  blankStagingSlots(rig_, chunk);
  rig_.drain();
  EXPECT_TRUE(same(readStagingSlots(rig_, chunk), Buffer(kStagingSlotBytes, kGuard)));

  // No worker has expanded this key yet, though it has served many jobs.
  const uint64_t before = counted(Counter::kHelperBytes);
  const auto ticket = engine_.start(Operation::kSeal, *key_, chunk, 1);
  rig_.drain();
  EXPECT_EQ(await(ticket), Outcome::kDone);
  EXPECT_TRUE(same(readStagingSlots(rig_, chunk), sealOnHost(traffic_, chunk, plain)));
  EXPECT_EQ(counted(Counter::kHelperBytes), before);
}

TEST_F(Takeover, ASumInPlaceIsDoneOnceWhoeverWinsIt) {
  constexpr size_t kSum = 64 << 10;
  constexpr uint8_t kRounds = 60;
  uint8_t *const total = onDevice(Buffer(kSum)), *const ones = onDevice(Buffer(kSum, 1));
  const uint64_t before = counted(Counter::kHelperBytes);
  for (int round = 0; round < kRounds; ++round) {
    const auto ticket =
        engine_.compute({Arithmetic::Kind::kCombine, DataType::kUint8, ReduceOp::kSum, 1, total, total, ones, kSum});
    if (round % 10 != 0) rig_.engine.launchSweeper(rig_.stream.get());
    if (round % 10 == 5) rig_.drain();
    std::this_thread::sleep_for(random_() % 3000 * 1us);
    ASSERT_EQ(await(ticket), Outcome::kDone);
  }
  rig_.drain();
  EXPECT_TRUE(same(load(total, kSum), Buffer(kSum, kRounds)));
  EXPECT_THAT(counted(Counter::kHelperBytes) - before,
              ::testing::AllOf(::testing::Gt(0), ::testing::Lt(kRounds * kSum)));
}

TEST_F(Takeover, NothingIsWrittenAfterACancelReturns) {
  uint8_t *const to = onDevice(Buffer(kBytes)), *const from = onDevice(Buffer(kBytes, 1));
  ASSERT_EQ(await(engine_.compute({.to = to, .left = from, .bytes = 1})), Outcome::kDone);
  for (int round = 0; round < 10; ++round) {
    const Engine::Ticket ticket = engine_.compute({.to = to, .left = from, .bytes = kBytes}).value_or(0);
    ASSERT_EQ(engine_.poll(ticket), Outcome::kPending);
    std::this_thread::sleep_for(round * 500us);
    EXPECT_TRUE(engine_.cancel(ticket));
    store(to, Buffer(kBytes));
    std::this_thread::sleep_for(10ms);
    ASSERT_TRUE(same(load(to, kBytes), Buffer(kBytes)));
  }
}

TEST_F(Takeover, ADeadHelperFailsTheEngine) {
  const Chunk chunk = chunkOf(onDevice(Buffer(64)), 64);
  ASSERT_EQ(kill(helper_.process().id(), SIGKILL), 0);
  for (int i = 0; i < 2; ++i) {
    EXPECT_THAT(errorOf([&] { run(Operation::kSeal, chunk); }), HasSubstr("the copy helper has ended"));
  }
}

TEST_F(Takeover, MemoryThatIsNotAttachedIsNeverTouchedNorWaitedForForEver) {
  const auto memory = allocateOnDevice<uint8_t>(64);
  EXPECT_THAT(errorOf([&] { run(Operation::kSeal, chunkOf(memory.get(), 64)); }), HasSubstr("outside the registered"));
}

}  // namespace
}  // namespace hushring::testing
