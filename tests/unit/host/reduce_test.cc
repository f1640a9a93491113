// Arithmetic on the host, against a reference that works in wider types and rounds by hand.
#include "engine/reduce.h"

#include <cfenv>
#include <cmath>

#include "engine/host_engine.h"
#include "harness/native/float_format.h"
#include "harness/native/helpers.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace hushring::testing {
namespace {

using Buffer = std::vector<uint8_t>;
using Kind = Arithmetic::Kind;

uint64_t expectedFloat(const Arithmetic& a, uint64_t left, uint64_t right) {
  const FloatFormat format(a.type), single(DataType::kFloat32);
  const Wide x = format.decode(left), y = format.decode(right);
  if (a.kind == Kind::kDivide) {
    if (a.type == DataType::kFloat64 || a.divisor <= 8192) return format.encode(x / a.divisor);
    const auto toSingle = [&](Wide value) { return single.decode(single.encode(value)); };
    return format.encode(toSingle(x / toSingle(a.divisor)));
  }
  if (a.op == ReduceOp::kProd) return format.encode(x * y);
  if (a.op >= ReduceOp::kMaxNumber && (x != x) != (y != y)) return x != x ? right : left;
  if (a.op == ReduceOp::kSum || a.op == ReduceOp::kAvg || x != x || y != y) return format.encode(x + y);
  const bool less = x < y || (x == y && std::signbit(static_cast<double>(x)));
  return less == (a.op == ReduceOp::kMin || a.op == ReduceOp::kMinNumber) ? left : right;
}

uint64_t expectedInteger(const Arithmetic& a, uint64_t left, uint64_t right) {
  const auto value = [&](uint64_t bits) {
    const size_t width = 8 * sizeOf(a.type);
    const bool negative = nameOf(a.type)[0] == 'i' && bits >> (width - 1);
    return __int128_t{bits} - (__int128_t{negative} << width);
  };
  if (a.kind == Kind::kDivide) return value(left) / a.divisor;
  const uint64_t larger = std::max(value(left), value(right)), smaller = std::min(value(left), value(right));
  const uint64_t results[kReduceOps] = {left + right, left * right, larger,       smaller,
                                        left + right, left & right, left | right, left ^ right};
  return results[static_cast<unsigned>(a.op)];
}

Buffer expected(const Arithmetic& a, const OperandPairs& pairs) {
  Buffer results(pairs.left.size());
  for (size_t at = 0; at < results.size(); at += pairs.size) {
    uint64_t left = 0, right = 0;
    std::memcpy(&left, &pairs.left[at], pairs.size);
    std::memcpy(&right, &pairs.right[at], pairs.size);
    const uint64_t result = isFloat(a.type) ? expectedFloat(a, left, right) : expectedInteger(a, left, right);
    std::memcpy(&results[at], &result, pairs.size);
  }
  return results;
}

Arithmetic bound(Arithmetic a, Buffer& to, const Buffer& left, const Buffer& right) {
  a.to = to.data();
  a.left = left.data();
  a.right = a.kind == Kind::kCombine ? right.data() : nullptr;
  a.bytes = to.size();
  return a;
}

Buffer computed(const Arithmetic& a, const Buffer& left, const Buffer& right, VectorUnit unit) {
  Buffer results(left.size());
  computeOnHost(bound(a, results, left, right), unit);
  return results;
}

std::vector<VectorUnit> vectorUnits() {
  std::vector<VectorUnit> units = {VectorUnit::kBaseline, VectorUnit::kAvx2, VectorUnit::kAvx512};
  units.resize(static_cast<size_t>(widestVectorUnit()) + 1);
  return units;
}

::testing::AssertionResult same(const Buffer& actual, const Buffer& wanted, const Arithmetic& a, VectorUnit unit) {
  if (actual == wanted) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << describe(a) << " on vector unit " << static_cast<int>(unit)
                                       << " differs at byte "
                                       << std::ranges::mismatch(actual, wanted).in1 - actual.begin();
}

// The thread's floating-point mode, without its status flags.
#ifdef __x86_64__
constexpr uint64_t kFlushToZero = 0x8040;
uint64_t floatMode() { return _mm_getcsr() & ~0x3fU; }
void setFloatMode(uint64_t mode) { _mm_setcsr(mode); }
#else
constexpr uint64_t kFlushToZero = 1 << 24;
uint64_t floatMode() { return __builtin_aarch64_get_fpcr(); }
void setFloatMode(uint64_t mode) { __builtin_aarch64_set_fpcr(mode); }
#endif

class Reduce : public ::testing::TestWithParam<DataType> {};

TEST_P(Reduce, MatchesTheReferenceEitherWayRound) {
  const OperandPairs pairs(GetParam(), 20000, 1);
  for (const Arithmetic& a : operationsOn(GetParam())) {
    const Buffer wanted = expected(a, pairs);
    for (const VectorUnit unit : vectorUnits()) {
      EXPECT_TRUE(same(computed(a, pairs.left, pairs.right, unit), wanted, a, unit));
      if (a.kind != Kind::kCombine) continue;
      EXPECT_TRUE(same(computed(a, pairs.right, pairs.left, unit), wanted, a, unit));
    }
  }
}

TEST_P(Reduce, IgnoresAndKeepsTheThreadsFloatMode) {
  const OperandPairs pairs(GetParam(), 500, 2);
  for (const Arithmetic& a : operationsOn(GetParam())) {
    const Buffer wanted = expected(a, pairs);
    for (const VectorUnit unit : vectorUnits()) {
      for (const int rounding : {FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
        std::feclearexcept(FE_ALL_EXCEPT);  // or the reference's would trap below
        std::fesetround(rounding);
        if (rounding == FE_TONEAREST) setFloatMode(floatMode() | kFlushToZero);
        if (rounding == FE_UPWARD) feenableexcept(FE_ALL_EXCEPT);
        const uint64_t before = floatMode();
        const Buffer actual = computed(a, pairs.left, pairs.right, unit);
        const uint64_t after = floatMode();
        std::fesetenv(FE_DFL_ENV);
        EXPECT_EQ(after, before);
        EXPECT_TRUE(same(actual, wanted, a, unit)) << "in mode " << before;
      }
    }
  }
}

TEST_P(Reduce, WritesOnlyItsResultAtAnyLengthAndInPlace) {
  const OperandPairs pairs(GetParam(), 500, 3);
  std::mt19937_64 random(4);
  for (Arithmetic a : operationsOn(GetParam())) {
    const Buffer all = expected(a, pairs);
    for (const VectorUnit unit : vectorUnits()) {
      for (a.bytes = 0; a.bytes < 200; a.bytes += pairs.size) {
        const size_t at = random() % ((all.size() - a.bytes) / pairs.size) * pairs.size, place = random() % 3;
        Buffer actual = place == 0 ? pairs.left : pairs.right, wanted = actual;
        std::copy_n(&all[at], a.bytes, &wanted[at]);
        a.to = &actual[at];
        a.left = place == 0 ? a.to : &pairs.left[at];
        a.right = place == 1 ? a.to : &pairs.right[at];
        computeOnHost(a, unit);
        ASSERT_TRUE(same(actual, wanted, a, unit));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Types, Reduce,
                         ::testing::Values(DataType::kInt8, DataType::kUint8, DataType::kInt32, DataType::kUint32,
                                           DataType::kInt64, DataType::kUint64, DataType::kFloat16, DataType::kFloat32,
                                           DataType::kFloat64, DataType::kBfloat16),
                         [](const auto& test) { return nameOf(test.param); });

// As a ring takes it, from an element for each rank.
uint64_t averageOf(DataType type, const std::vector<uint64_t>& elements) {
  const auto run = [&](Kind kind, DataType as, ReduceOp op, uint64_t left, uint64_t right = 0) {
    uint64_t result = 0;
    const auto bytes = [](uint64_t& word) { return reinterpret_cast<uint8_t*>(&word); };
    const Arithmetic a{kind,          as,          op,           static_cast<uint32_t>(elements.size()),
                       bytes(result), bytes(left), bytes(right), sizeOf(widened(type))};
    a.check();
    computeOnHost(a);
    return result;
  };
  uint64_t sum = run(Kind::kWiden, type, ReduceOp::kAvg, elements[0]);
  for (size_t i = 1; i < elements.size(); ++i) {
    sum =
        run(Kind::kCombine, widened(type), wideSumOf(type), sum, run(Kind::kWiden, type, ReduceOp::kAvg, elements[i]));
  }
  return run(Kind::kAverage, type, ReduceOp::kAvg, sum);
}

class Averages : public ::testing::TestWithParam<DataType> {
 protected:
  const DataType type_ = GetParam();
  const FloatFormat real_{type_};
  const uint64_t sign_ = uint64_t{1} << (8 * sizeOf(type_) - 1), binade_ = uint64_t{1} << fractionBits(type_);
  const uint64_t infinity_ = sign_ - binade_;
};

// The reference rounds each partial sum to the precision of the type that holds it, with no largest value.
TEST_P(Averages, AreThoseOfASumThatCannotOverflow) {
  const FloatFormat carrier(widened(type_));
  const auto rounded = [&](Wide x) {
    const Wide scale = x > 1 || x < -1 ? 0x1p20 : 1;
    return carrier.decode(carrier.encode(x / scale)) * scale;
  };
  std::mt19937_64 random(8);
  for (int trial = 0; trial < 6000; ++trial) {
    std::vector<uint64_t> elements(2 + random() % 31);
    const uint64_t top = trial % 3 == 0   ? infinity_
                         : trial % 3 == 1 ? 1 + random() % (2 * binade_)
                                          : 1 + random() % infinity_;
    const uint64_t spread = std::min(top, (1 + random() % (trial % 2 ? 2 : 60)) * binade_), signs = random() & sign_;
    Wide sum = -0.0, magnitudes = 0;
    for (uint64_t& x : elements) {
      x = top - 1 - random() % spread;
      magnitudes += real_.decode(x);
      x |= random() & signs;
      sum = rounded(sum + real_.decode(x));
    }
    const uint64_t got = averageOf(type_, elements);
    const Wide mean = sum / elements.size(), error = real_.decode(got) - mean;
    // Sums of subnormals never reach the binades that have one bit less, and large values never fall to them.
    if (type_ == DataType::kFloat16) {
      ASSERT_EQ(got, real_.encode(rounded(mean))) << trial;
    } else if (top <= 2 * binade_ || top - spread >= (20 + fractionBits(type_)) * binade_) {
      ASSERT_EQ(got, real_.encode(mean)) << trial;
    } else {
      ASSERT_TRUE((error < 0 ? -error : error) <= 4 * magnitudes / (2 * binade_) + real_.decode(1)) << trial;
    }
  }
}

TEST_P(Averages, KeepWhatIsSpecialAndTheEndsOfTheRange) {
  const uint64_t largest = infinity_ - 1, nan = sign_ - 1;
  for (const size_t ranks : {2, 3, 4, 5, 64}) {
    for (const uint64_t x : {uint64_t{0}, sign_, uint64_t{1}, 3 | sign_, binade_, infinity_, infinity_ | sign_, nan}) {
      EXPECT_EQ(averageOf(type_, std::vector(ranks, x)), x) << ranks;
    }
  }
  EXPECT_EQ(averageOf(type_, {largest, largest}), largest);
  EXPECT_EQ(averageOf(type_, {largest, largest, largest | sign_, largest | sign_}), 0);
  EXPECT_EQ(averageOf(type_, {largest, largest, infinity_ | sign_}), infinity_ | sign_);
  EXPECT_EQ(averageOf(type_, {infinity_, 1, infinity_ | sign_}), nan);
  EXPECT_EQ(averageOf(type_, {1, infinity_ + 1}), nan);
  for (const size_t ranks : {3, 7, 255, 1000, 65'536}) {
    EXPECT_LT(averageOf(type_, std::vector(ranks, largest)), infinity_) << ranks;
  }
}

INSTANTIATE_TEST_SUITE_P(Types, Averages,
                         ::testing::Values(DataType::kFloat16, DataType::kFloat32, DataType::kFloat64,
                                           DataType::kBfloat16),
                         [](const auto& test) { return nameOf(test.param); });

TEST(HostCompute, ResizesHalvesOverTheThreadPool) {
  ThreadPool threadPool(2);
  HostEngine engine({}, threadPool);
  std::vector<uint16_t> halves(300'001), back(halves.size());
  std::vector<float> singles(halves.size());
  for (size_t i = 0; i < halves.size(); ++i) halves[i] = i % 0x7c00;
  const auto run = [&](Kind kind, void* to, const void* from) {
    const Arithmetic a{kind,    DataType::kFloat16,        ReduceOp::kAvg,
                       1,       static_cast<uint8_t*>(to), static_cast<const uint8_t*>(from),
                       nullptr, 4 * halves.size()};
    const Engine::Ticket ticket = engine.compute(a).value_or(0);
    while (engine.poll(ticket) == Engine::Outcome::kPending) threadPool.help();
  };
  run(Kind::kWiden, singles.data(), halves.data());
  run(Kind::kAverage, back.data(), singles.data());
  EXPECT_EQ(singles[8 * 0x7c00 + 0x3c00], 1);
  EXPECT_TRUE(back == halves);
}

TEST(HostCompute, SplitsLargeWorkOverTheThreadPool) {
  const Buffer left = randomBytes((1 << 20) + 24, 5), right = randomBytes(left.size(), 6);
  for (const unsigned helpers : {0, 2}) {
    ThreadPool threadPool(helpers);
    HostEngine engine({}, threadPool);
    for (const Kind kind : {Kind::kCopy, Kind::kCombine, Kind::kDivide}) {
      const Arithmetic a{kind, DataType::kFloat64, ReduceOp::kSum, 3};
      Buffer actual(left.size());
      const Engine::Ticket ticket = engine.compute(bound(a, actual, left, right)).value_or(0);
      Engine::Outcome outcome;
      while ((outcome = engine.poll(ticket)) == Engine::Outcome::kPending) threadPool.help();
      EXPECT_EQ(outcome, Engine::Outcome::kDone);
      EXPECT_TRUE(actual == (kind == Kind::kCopy ? left : computed(a, left, right, VectorUnit::kBaseline)));
    }
  }
}

TEST(HostCompute, WorksOnWhenEveryTicketIsHeld) {
  ThreadPool threadPool(1);
  HostEngine engine({}, threadPool);
  Buffer idle(256 << 10), from(256 << 10, 7), to(256 << 10);
  std::vector<Engine::Ticket> held;
  while (held.size() < 8 * kMaxThreads) {
    const std::optional<Engine::Ticket> ticket = engine.compute(bound({}, idle, idle, idle));
    if (!ticket) FAIL() << "full after " << held.size();
    held.push_back(*ticket);
  }
  const std::optional<Engine::Ticket> copy = engine.compute(bound({}, to, from, from));
  EXPECT_TRUE(copy && engine.poll(*copy) == Engine::Outcome::kDone);
  EXPECT_EQ(to, from);
  for (const Engine::Ticket ticket : held) EXPECT_TRUE(engine.cancel(ticket));
}

TEST(HostCompute, RefusesWhatIsNotDefined) {
  ThreadPool threadPool(0);
  HostEngine engine({}, threadPool);
  alignas(8) uint8_t data[16] = {};
  const auto refusal = [&](const Arithmetic& a) { return errorOf([&] { engine.compute(a); }); };
  EXPECT_THAT(refusal({Kind::kDivide, DataType::kInt32, {}, 0, data, data, nullptr, 8}), HasSubstr("divide by 0"));
  EXPECT_THAT(refusal({Kind::kCombine, DataType::kFloat32, ReduceOp::kXor}), HasSubstr("xor is for integers"));
  EXPECT_THAT(refusal({Kind::kCombine, DataType::kInt32, {}, 1, data, data, data + 2, 8}), HasSubstr("multiple of 4"));
  EXPECT_THAT(refusal({Kind::kCombine, DataType::kInt64, {}, 1, data, data, data, 12}), HasSubstr("multiple of 8"));
  EXPECT_THAT(refusal({Kind::kCombine, DataType{static_cast<uint8_t>(DataType::kLastHfp) + 1}}), HasSubstr("unknown"));
}

}  // namespace
}  // namespace hushring::testing
