// The worker's arithmetic against the host's, bit for bit. tests/unit/host/reduce_test.cc holds the host to a
// reference.
#include "gpu/kernels/rig.h"
#include "harness/native/arithmetic_cases.h"

namespace hushring::testing {
namespace {

using Kind = Arithmetic::Kind;

class DeviceArithmetic : public ::testing::Test {
 protected:
  static constexpr size_t kCapacity = 2 << 20, kInPlace = SIZE_MAX;

  Engine::Ticket post(const Arithmetic& a) {
    const auto ticket = rig_.engine.compute(a);
    if (!ticket) throw std::runtime_error("the engine is full");
    return *ticket;
  }

  // Runs `a` on operands at the given offsets, into a third buffer or in place.
  void compare(Arithmetic a, const Buffer& left, const Buffer& right, size_t toOffset, size_t leftOffset = 0,
               size_t rightOffset = 0) {
    Buffer wanted(left.size() / a.operandSize() * a.resultSize());
    a.bytes = std::max(left.size(), wanted.size());
    computeOnHost({a.kind, a.type, a.op, a.divisor, wanted.data(), left.data(), right.data(), a.bytes});
    a.left = a.to = left_.write(left, leftOffset);
    if (a.kind == Kind::kCombine) a.right = right_.write(right, rightOffset);
    if (toOffset != kInPlace) a.to = to_.blank(wanted.size(), toOffset);
    const Engine::Ticket ticket = post(a);
    rig_.drain();
    ASSERT_EQ(rig_.engine.poll(ticket), Outcome::kDone);
    EXPECT_TRUE(same((toOffset == kInPlace ? left_ : to_).read(), wanted))
        << describe(a) << " at offsets " << toOffset << ", " << leftOffset << ", " << rightOffset;
  }

  Rig rig_;
  Plaintext to_{kCapacity}, left_{kCapacity}, right_{kCapacity};
  std::mt19937_64 random_{1};
};

TEST_F(DeviceArithmetic, EveryOperationGivesTheHostsBits) {
  for (unsigned i = 0; i < kDataTypes; ++i) {
    const auto type = static_cast<DataType>(i);
    const OperandPairs pairs(type, 3001, i);
    for (const Arithmetic& a : operationsOn(type)) compare(a, pairs.left, pairs.right, 0);
  }
}

TEST_F(DeviceArithmetic, EveryStepOfAnAverageGivesTheHostsBits) {
  for (const DataType type : {DataType::kFloat16, DataType::kBfloat16, DataType::kFloat32, DataType::kFloat64}) {
    const OperandPairs plain(type, 5001, 1), wide(widened(type), 5001, 2);
    for (const uint32_t ranks : {2, 65'535}) {
      compare({Kind::kWiden, type, ReduceOp::kAvg, ranks}, plain.left, {}, wide.size, plain.size);
      compare({Kind::kCombine, widened(type), wideSumOf(type), ranks}, wide.left, wide.right, 0);
      compare({Kind::kAverage, type, ReduceOp::kAvg, ranks}, wide.left, {}, plain.size, wide.size);
    }
  }
}

TEST_F(DeviceArithmetic, AnyLengthAndAlignmentInPlaceOrNot) {
  for (int trial = 0; trial < 300; ++trial) {
    const auto type = static_cast<DataType>(random_() % kDataTypes);
    const std::vector<Arithmetic> operations = operationsOn(type);
    const auto below = [&](size_t limit) { return random_() % limit / sizeOf(type) * sizeOf(type); };
    const size_t bytes = below(trial % 10 ? 80 : 80000), left = below(32), right = below(32);
    const size_t to = trial % 3 ? below(32) : kInPlace;
    const Buffer a = randomBytes(random_, bytes), b = randomBytes(random_, bytes);
    compare(operations[random_() % operations.size()], a, b, to, left, right);
  }
}

TEST_F(DeviceArithmetic, CopiesAtEveryPairOfAlignments) {
  for (size_t pair = 0; pair < 256; ++pair) {
    // A copy takes no notice of the type.
    compare({.type = DataType::kFloat64}, randomBytes(random_, 40 + random_() % 60), {}, pair / 16, pair % 16);
  }
}

TEST_F(DeviceArithmetic, LargeWorkIsSharedByAllGroups) {
  const Buffer left = randomBytes(random_, kCapacity - 2), right = randomBytes(random_, left.size());
  const uint64_t before = rig_.engine.activity().posted;
  compare({Kind::kCombine, DataType::kBfloat16}, left, right, 2, 2, 8);
  EXPECT_EQ(rig_.engine.activity().posted - before, rig_.engine.width() * 2);
}

TEST_F(DeviceArithmetic, ALiveWorkerSeesWhatTheHostAndEarlierJobsWrote) {
  constexpr size_t kBytes = 20000;
  uint8_t *const pinned = rig_.stagingSlot(0), *const total = to_.write(Buffer(kBytes));
  Buffer wanted(kBytes);
  const LiveWorker worker(rig_.engine, rig_.end[0]);
  const auto run = [&](const Arithmetic& a) {
    const Engine::Ticket ticket = post(a);
    return eventually([&] { return rig_.engine.poll(ticket) == Outcome::kDone; });
  };
  for (int round = 0; round < 20; ++round) {
    std::ranges::copy(randomBytes(random_, kBytes), pinned);
    for (size_t i = 0; i < kBytes; ++i) wanted[i] += pinned[i];
    ASSERT_TRUE(run({Kind::kCombine, DataType::kUint8, ReduceOp::kSum, 1, total, pinned, total, kBytes}));
    ASSERT_TRUE(run({.to = pinned, .left = total, .bytes = kBytes}));
    ASSERT_TRUE(same({pinned, pinned + kBytes}, wanted));
  }
}

TEST_F(DeviceArithmetic, CancelledJobsWriteNothingAndFreeTheirTickets) {
  const Arithmetic copy{.to = to_.blank(40000), .left = left_.write(Buffer(40000)), .bytes = 40000};
  std::vector<Engine::Ticket> tickets;
  while (const auto ticket = rig_.engine.compute(copy)) {
    tickets.push_back(*ticket);
    ASSERT_LT(tickets.size(), 10000U);
  }
  for (const Engine::Ticket ticket : tickets) EXPECT_TRUE(rig_.engine.cancel(ticket));
  rig_.drain();
  EXPECT_TRUE(same(to_.read(), Buffer(40000, kGuard)));
  compare({}, Buffer(100), {}, 0);
}

TEST_F(DeviceArithmetic, RefusesWhatIsNotDefinedOrTooLarge) {
  EXPECT_EQ(errorOf([&] { post({.kind = Kind::kDivide, .divisor = 0}); }), "cannot divide by 0");
  EXPECT_EQ(errorOf([&] { post({.bytes = (256 << 20) + 1}); }),
            "the device engine computes at most 268435456 bytes at once, not 268435457");
  EXPECT_TRUE(rig_.engine.activity().idle());
}

}  // namespace
}  // namespace hushring::testing
