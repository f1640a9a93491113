// The worker's HEAR passes against the host's, bit for bit. tests/unit/host holds the host's to their references.
#include "gpu/kernels/rig.h"
#include "harness/native/hear_cases.h"

namespace hushring::testing {
namespace {

using enum DataType;
using hear::Format;

// The four buffers of a pass.
using Buffers = std::array<Buffer, 4>;
enum { kPlain, kExponents, kCodewords, kTags };

class DeviceHear : public ::testing::Test {
 protected:
  static constexpr size_t kCapacity = 256 << 10;

  void useKeys(Cipher cipher) {
    hostKeys_ = std::make_unique<hear::HostKeys>(hearKeys(9, cipher));
    keys_ = rig_.engine.prepare(hearKeys(9, cipher));
  }
  void SetUp() override { useKeys(Cipher::kAes128Gcm); }

  Outcome finish(const hear::Pass& pass) {
    const auto ticket = rig_.engine.start(pass, keys_.get());
    if (!ticket) throw std::runtime_error("the engine is full");
    rig_.drain();
    return rig_.engine.poll(*ticket);
  }

  // Runs a pass on both sides, from the same buffers, and leaves the host's results in them.
  Outcome compare(hear::Pass pass, PassKind kind, Buffers& buffers, bool skewed = false) {
    const size_t sizes[] = {sizeOf(pass.format.type), pass.format.codeBytes(), pass.format.elementBytes, 16};
    uint8_t** const pointers[] = {&pass.plain, &pass.exponents, &pass.codewords, &pass.tags};
    pass.kind = kind;
    for (size_t i = 0; i < 4; ++i) *pointers[i] = memory_[i].write(buffers[i], skewed ? random_() % 16 * sizes[i] : 0);
    const Outcome outcome = finish(pass);
    for (size_t i = 0; i < 4; ++i) *pointers[i] = buffers[i].data();
    SCOPED_TRACE(
        concat(describe(pass.format), ", pass ", static_cast<int>(kind), ", ", pass.count, " from ", pass.first));
    EXPECT_EQ(outcome, hear::runOnHost(pass, hostKeys_.get()));
    for (size_t i = 0; i < 4; ++i) EXPECT_TRUE(same(memory_[i].read(), buffers[i])) << "buffer " << i;
    return outcome;
  }

  static Buffers buffersFor(const Format& format, const Buffer& plain) {
    const size_t count = plain.size() / sizeOf(format.type);
    return {plain, Buffer(format.exponentBytes(count), kGuard), Buffer(format.codewordBytes(count), kGuard),
            Buffer(format.tagBytes(count), kGuard)};
  }

  // Compares the first passes of one contributor. Returns a genuine total, made on the host, with nothing in kPlain.
  Buffers compareMasking(hear::Pass& pass, const Buffer& plain, bool skewed = false) {
    const Format& format = pass.format;
    pass.count = plain.size() / sizeOf(format.type);
    pass.operation = random_();
    pass.contributor = (format.contributors - random_() % 3) % format.contributors;
    Buffers buffers = buffersFor(format, plain);
    if (format.scheme == hear::Scheme::kFloatSum) compare(pass, PassKind::kFindExponents, buffers, skewed);
    compare(pass, PassKind::kMask, buffers, skewed);

    // The masks telescope, so the first stream's keystream alone turns any codewords and their tags into a total.
    Masked total(format, pass.count);
    total.exponents = buffers[kExponents];
    total.codewords = buffers[kCodewords];
    if (format.verified) {
      MaskedAllreduce alone{format, *hostKeys_, pass.operation, pass.first};
      alone.format.contributors = 1;
      alone.run(PassKind::kMask, 0, plain, total);
    }
    return {Buffer(plain.size(), kGuard), total.exponents, total.codewords, total.tags};
  }

  Rig rig_{32, 1};
  std::array<Plaintext, 4> memory_{Plaintext(kCapacity), Plaintext(kCapacity), Plaintext(kCapacity),
                                   Plaintext(kCapacity)};
  std::unique_ptr<hear::HostKeys> hostKeys_;
  std::unique_ptr<Engine::Key> keys_;
  std::mt19937_64 random_{1};
};

TEST_F(DeviceHear, EveryFormatGivesTheHostsBits) {
  for (const Format& format : everyFormat()) {
    // Special values, then any bits at all, then ordinary ones.
    Buffer plain = tameInput(format.type, 300, random_);
    if (format.scheme < hear::Scheme::kHfpProduct || format.averages) {
      const Buffer wild = OperandPairs(format.type, 100, random_()).right;
      plain.insert(plain.begin(), wild.end() - 150 * sizeOf(format.type), wild.end());
    }
    hear::Pass pass{.format = format};
    Buffers total = compareMasking(pass, plain);
    EXPECT_EQ(compare(pass, PassKind::kUnmask, total), Outcome::kDone) << describe(format);
  }
}

TEST_F(DeviceHear, AnyLengthAlignmentAndPosition) {
  useKeys(Cipher::kAes256Gcm);
  const std::vector<Format> formats = everyFormat();
  for (int trial = 0; trial < 60; ++trial) {
    hear::Pass pass{.format = formats[random_() % formats.size()]};
    // Shortly before a carry out of the counter's second or fourth byte.
    pass.first = ((uint64_t{16} << (trial % 2 ? 16 : 32)) / pass.format.elementBytes) - 1024 * (1 + random_() % 3);
    const size_t bytes =
        trial % 4 == 3 ? random_() % 64 : random_() % (pass.format.scheme < hear::Scheme::kHfpProduct ? 70000 : 20000);
    Buffers total =
        compareMasking(pass, tameInput(pass.format.type, bytes / pass.format.elementBytes, random_), trial % 3 != 0);
    EXPECT_EQ(compare(pass, PassKind::kUnmask, total, trial % 3 != 0), Outcome::kDone) << describe(pass.format);
  }
}

TEST_F(DeviceHear, TagsCoverEveryBlockAndAForgedOneStoresNothing) {
  for (const auto& [type, op] : {std::pair{kInt8, ReduceOp::kXor},
                                 {kInt32, ReduceOp::kXor},
                                 {kInt64, ReduceOp::kXor},
                                 {kInt32, ReduceOp::kSum},
                                 {kInt64, ReduceOp::kSum},
                                 {kBfloat16, ReduceOp::kSum},
                                 {kFloat32, ReduceOp::kAvg},
                                 {kFloat64, ReduceOp::kSum}}) {
    hear::Pass pass{.format = formatOf(type, op, 3), .first = 1024};
    const Buffers total = compareMasking(pass, tameInput(type, 70001 / pass.format.elementBytes, random_));
    for (const size_t byte : {random_() % total[kCodewords].size() | 7, total[kCodewords].size() - 1}) {
      Buffers lie = total;
      lie[kCodewords].at(byte) ^= 0x80;
      EXPECT_EQ(compare(pass, PassKind::kUnmask, lie), Outcome::kForged);
      EXPECT_EQ(elementOf(lie[kPlain], type, byte / pass.format.elementBytes), elementOf(total[kPlain], type, 0));
    }
  }
}

TEST_F(DeviceHear, TwoContributorsRoundAsTheHostsDo) {
  for (const DataType type : kFloatTypes) {
    const hear::Pass pass{.format = formatOf(type, ReduceOp::kSum, 2)};
    const OperandPairs pairs(type, 500, 1);
    const MaskedAllreduce onHost{pass.format, *hostKeys_};
    Buffers buffers = buffersFor(pass.format, pairs.left);
    buffers[kExponents] = onHost.mask({pairs.left, pairs.right})[0].exponents;
    hear::Pass masking = pass;
    masking.count = pairs.left.size() / pairs.size;
    EXPECT_EQ(compare(masking, PassKind::kMask, buffers), Outcome::kDone);
  }
}

TEST_F(DeviceHear, RefusesValuesOutOfRange) {
  for (const Floats floats : {Floats::kFixedPoint, Floats::kHfpV2}) {
    const hear::Pass pass{.format = formatOf(kFloat32, ReduceOp::kSum, 2, {false, floats, 6}), .count = 3};
    for (const double x : {63.0, -100.0}) {
      Buffers buffers = buffersFor(pass.format, floatsOf(kFloat32, {1, 2, x}));
      EXPECT_EQ(compare(pass, PassKind::kMask, buffers), x > 0 ? Outcome::kDone : Outcome::kRefused);
    }
  }
}

TEST_F(DeviceHear, WorksInPlaceInPinnedMemoryAfterAnEmptyPass) {
  hear::Pass pass{.format = formatOf(kInt32, ReduceOp::kXor, 1),
                  .plain = rig_.stagingSlot(0),
                  .codewords = rig_.stagingSlot(0),
                  .tags = rig_.stagingSlot(2)};
  ASSERT_EQ(finish(pass), Outcome::kDone);  // which must not count as having cached the keys
  pass.count = 10001;
  const Buffer plain = randomBytes(random_, 4 * pass.count);
  std::ranges::copy(plain, pass.plain);
  ASSERT_EQ(finish(pass), Outcome::kDone);
  const Masked wanted = MaskedAllreduce{pass.format, *hostKeys_, 0}.mask({plain})[0];
  EXPECT_TRUE(same({pass.codewords, pass.codewords + plain.size()}, wanted.codewords));
  pass.kind = PassKind::kUnmask;
  ASSERT_EQ(finish(pass), Outcome::kDone);
  EXPECT_TRUE(same({pass.plain, pass.plain + plain.size()}, plain));
}

TEST_F(DeviceHear, KeysGiveTheirSlotsBackAndCombiningIsLeftToTheHost) {
  const hear::Pass pass{.format = formatOf(kInt32, ReduceOp::kSum, 1), .count = 1};
  for (int epoch = 0; epoch < 20; ++epoch) {  // more than the engine has room for at once
    useKeys(epoch % 3 ? Cipher::kAes128Gcm : Cipher::kAes256Gcm);
    Buffers buffers = buffersFor(pass.format, Buffer(4, epoch));
    compare(pass, PassKind::kMask, buffers);
  }
  EXPECT_EQ(errorOf([&] { rig_.engine.compute({Arithmetic::Kind::kCombine, kUint128}); }),
            "only the host combines what HEAR sends");
}

}  // namespace
}  // namespace hushring::testing
