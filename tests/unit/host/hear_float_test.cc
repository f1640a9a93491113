// HEAR's float schemes on the host, against exact arithmetic.
#include <bit>
#include <cfenv>

#include "harness/native/hear_cases.h"
#include "harness/native/helpers.h"

namespace hushring::testing {
namespace {

using enum DataType;
using enum ReduceOp;
using hear::Format;

Wide magnitudeOf(Wide x) { return x < 0 ? -x : x; }
Wide twoTo(int power) { return ldexpl(1, power); }

class HearFloats : public ::testing::TestWithParam<DataType> {
 protected:
  Wide valueOf(const Buffer& buffer, size_t i) const { return real_.decode(elementOf(buffer, type_, i)); }
  Wide rounded(Wide x) const { return real_.decode(real_.encode(x)); }

  Buffer bufferOf(const std::vector<uint64_t>& bits) const {
    Buffer buffer(bits.size() * sizeOf(type_));
    for (size_t i = 0; i < bits.size(); ++i) setElement(buffer, type_, i, bits[i]);
    return buffer;
  }

  // Each run of 32 elements has a range of its own, the subnormals' and the largest among them.
  std::vector<Buffer> wideRangingInputs(unsigned ranks, size_t count) {
    std::vector<std::vector<uint64_t>> bits(ranks);
    for (size_t group = 0; 32 * group < count; ++group) {
      const uint64_t top = group == 0 ? binade_ : group == 1 ? infinity_ : 1 + random_() % infinity_;
      const uint64_t spread = std::min(top, (1 + random_() % (group % 2 ? 2 : 40)) * binade_);
      for (auto& rank : bits) {
        while (rank.size() < std::min(count, 32 * group + 32))
          rank.push_back((top - 1 - random_() % spread) | (random_() & sign_));
      }
    }
    std::vector<Buffer> inputs(ranks);
    std::ranges::transform(bits, inputs.begin(), [&](const auto& rank) { return bufferOf(rank); });
    return inputs;
  }

  // The least E with |x| < 2^E for all that share element i's exponent, but not below what the codes can say.
  int exponentFor(const Format& format, const std::vector<Buffer>& inputs, size_t i) const {
    const size_t begin = format.ownExponents ? i : i / 32 * 32;
    const size_t end = format.ownExponents ? i + 1 : std::min(begin + 32, inputs[0].size() / sizeOf(type_));
    uint64_t largest = ((bias_ == 127 ? 2 : 0) + format.ownExponents) * binade_;
    for (const Buffer& input : inputs) {
      for (size_t j = begin; j < end; ++j) largest = std::max(largest, elementOf(input, type_, j) & ~sign_);
    }
    return static_cast<int>(largest / binade_) + 1 - bias_;
  }

  void checkSum(const Format& format, const std::vector<Buffer>& inputs) {
    const Buffer result = MaskedAllreduce{format, keys_, random_()}(inputs);
    const unsigned ranks = format.contributors, divisor = format.averages ? ranks : 1;
    const int fraction = 8 * format.elementBytes - 1 - static_cast<int>(std::ceil(std::log2(ranks)));
    int exponent = format.exponent;
    for (size_t i = 0; i < result.size() / sizeOf(type_); ++i) {
      if (format.scheme == hear::Scheme::kFloatSum && (format.ownExponents || i % 32 == 0))
        exponent = exponentFor(format, inputs, i);
      const Wide unit = twoTo(exponent - fraction), got = valueOf(result, i);
      Wide exact = 0, inUnits = 0;
      for (const Buffer& input : inputs) {
        exact += valueOf(input, i);
        const auto units = static_cast<long double>(valueOf(input, i) / unit);
        inUnits += format.ownExponents && ranks == 2 ? floorl(units / 2) + ceill(units / 2) : rintl(units);  // to odd
      }
      const Wide bound = ranks * unit / 2, model = inUnits * unit / divisor;
      if (format.averages && type_ == kFloat64) {  // rounded before the division too
        ASSERT_TRUE(magnitudeOf(got - model) <= magnitudeOf(model) * twoTo(-52) + real_.decode(1))
            << describe(format) << ", element " << i;
        continue;
      }
      ASSERT_TRUE(rounded((exact - bound) / divisor) <= got && got <= rounded((exact + bound) / divisor))
          << describe(format) << ", element " << i;
      ASSERT_TRUE(got == rounded(model)) << "rounded twice: " << describe(format) << ", element " << i;
    }
  }

  Format hfp(ReduceOp op, unsigned ranks, unsigned gamma, Floats floats = Floats::kHfp) const {
    return formatOf(type_, op, ranks, {false, floats, 0, gamma});
  }

  const DataType type_ = GetParam();
  const FloatFormat real_{type_};
  const uint64_t sign_ = uint64_t{1} << (8 * sizeOf(type_) - 1), binade_ = uint64_t{1} << fractionBits(type_);
  const uint64_t infinity_ = sign_ - binade_, nan_ = sign_ - 1, one_ = real_.encode(1);
  const int bias_ = one_ / binade_;
  std::mt19937_64 random_{7};
  const hear::HostKeys keys_{hearKeys(3)};
};

TEST_P(HearFloats, SumsAreWithinTheBoundAndRoundedOnce) {
  for (const unsigned ranks : {1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 128, 129}) {
    const std::vector<Buffer> inputs = wideRangingInputs(ranks, ranks < 10 ? 1100 : 150);
    checkSum(formatOf(type_, kSum, ranks, {.floats = Floats::kSharedExponents}), inputs);
    checkSum(formatOf(type_, kSum, ranks, {.floats = Floats::kOwnExponents, .plainAdder = ranks % 2 == 1}), inputs);
    checkSum(formatOf(type_, kAvg, ranks, {.floats = ranks % 2 ? Floats::kOwnExponents : Floats::kSharedExponents}),
             inputs);
  }
}

// Whatever its order, a sealed sum of P values is within (P - 1) u times the sum of their magnitudes. Each element has
// a range of its own, so its neighbours are far larger, far smaller or not finite.
TEST_P(HearFloats, ByDefaultNoSumIsWorseThanTheSealedBound) {
  constexpr size_t kCount = 400;
  const std::vector<uint64_t> special = OperandPairs::specialValues(type_);
  const Wide u = twoTo(-1 - fractionBits(type_));
  for (unsigned ranks = 2; ranks <= 32; ++ranks) {
    std::vector<std::vector<uint64_t>> bits(ranks, std::vector<uint64_t>(kCount));
    for (size_t i = 0; i < kCount; ++i) {
      const uint64_t tops[] = {1 + random_() % (5 * binade_), infinity_, 1 + random_() % infinity_};
      const uint64_t top = tops[std::min<size_t>(random_() % 5, 2)], signs = random_() & sign_;
      const uint64_t spreads[] = {2 * binade_, (fractionBits(type_) + 8) * binade_, top};
      const uint64_t spread = std::min(top, spreads[random_() % 3]);
      for (unsigned rank = 0; rank < ranks; ++rank) {
        uint64_t& x = bits[rank][i] = (top - 1 - random_() % spread) | (random_() & signs);
        if (i % 8 == 0 && rank % 2 == 1) x = bits[rank - 1][i] ^ sign_ ^ (random_() % 2);  // cancels, or nearly
        if (i % 8 == 1 && random_() % ranks == 0) x = special[random_() % special.size()];
        if (i % 40 == 2) x = random_() % (2 * ranks) ? sign_ : 0;
      }
    }
    std::vector<Buffer> inputs(ranks);
    std::ranges::transform(bits, inputs.begin(), [&](const auto& rank) { return bufferOf(rank); });
    for (const unsigned divisor : {1U, ranks}) {
      const Buffer result = MaskedAllreduce{formatOf(type_, divisor == 1 ? kSum : kAvg, ranks), keys_}(inputs);
      for (size_t i = 0; i < kCount; ++i) {
        Wide exact = -0.0, magnitudes = 0;
        for (const Buffer& input : inputs) exact += valueOf(input, i), magnitudes += magnitudeOf(valueOf(input, i));
        const uint64_t got = elementOf(result, type_, i);
        if (magnitudes == 0 || magnitudes * 0 != 0 || (ranks == 2 && divisor == 1)) {
          ASSERT_EQ(got, real_.encode(exact)) << ranks << " ranks, element " << i;
          continue;
        }
        // A sealed average rounds once more, and a sealed sum that may pass the largest value is infinite.
        const Wide bound = divisor == 1 ? (ranks - 1) * u * magnitudes : u * magnitudes + real_.decode(1) / 2;
        const bool overflows = divisor == 1 && got == real_.encode(exact < 0 ? exact - bound : exact + bound) &&
                               (got & ~sign_) == infinity_;
        ASSERT_TRUE(overflows || magnitudeOf(valueOf(result, i) - exact / divisor) <= bound)
            << ranks << " ranks, divisor " << divisor << ", element " << i;
      }
    }
  }
}

// The sum lies just above a tie, by less than the next wider float can tell.
TEST_P(HearFloats, AWideCodewordIsNotRoundedTwice) {
  if (type_ == kFloat64)
    return checkSum(formatOf(type_, kSum, 3),
                    {floatsOf(type_, {1}), floatsOf(type_, {0x1p-53}), floatsOf(type_, {0x1p-59})});
  const bool single = type_ == kFloat32;
  std::vector<Buffer> inputs(single ? 128 : 4, floatsOf(type_, {1}));
  inputs.push_back(floatsOf(type_, {std::ldexp(inputs.size(), -1 - fractionBits(type_))}));
  inputs.push_back(floatsOf(type_, {single ? 0x1p-52 : 0x1p-24}));
  checkSum(formatOf(type_, kSum, inputs.size(), {.plainAdder = true}), inputs);
}

TEST_P(HearFloats, ArrivalOrderChangesNothing) {
  const MaskedAllreduce allreduce{formatOf(type_, kSum, 7), keys_};
  std::vector<Buffer> inputs = wideRangingInputs(7, 200);
  const Buffer wanted = allreduce(inputs);
  for (int trial = 0; trial < 5; ++trial) {
    std::ranges::shuffle(inputs, random_);
    std::vector<Masked> sent = allreduce.mask(inputs);
    std::ranges::shuffle(sent, random_);
    EXPECT_EQ(allreduce.unmask(allreduce.combine(sent)), wanted);
  }
}

TEST_P(HearFloats, NonFiniteInputsAndOverflowGiveNonFiniteResults) {
  const uint64_t largest = infinity_ - 1, minusInfinity = infinity_ | sign_;
  const std::vector<Buffer> inputs = {
      bufferOf({infinity_, one_, infinity_, infinity_, infinity_ + 1, largest, largest | sign_, largest, largest}),
      bufferOf({one_, minusInfinity, infinity_, one_, one_, largest, largest | sign_, largest, 0}),
      bufferOf({largest | sign_, one_, one_, minusInfinity, minusInfinity, 0, 0, largest | sign_, 0})};
  EXPECT_EQ((MaskedAllreduce{formatOf(type_, kSum, 3, {.floats = Floats::kOwnExponents}), keys_}(inputs)),
            bufferOf({infinity_, minusInfinity, infinity_, nan_, nan_, infinity_, minusInfinity, largest, largest}));

  for (const uint64_t bad : {infinity_, minusInfinity, nan_ | sign_}) {
    std::vector<uint64_t> ones(70, one_), spoilt = ones, wanted(70, real_.encode(2));
    spoilt[40] = bad;
    ones[69] = spoilt[69] = largest;
    std::fill(&wanted[32], &wanted[64], nan_);
    std::fill(&wanted[64], &wanted[69], 0);  // too small beside the largest
    wanted[69] = infinity_;
    if (type_ == kFloat16) std::fill(&ones[64], &ones[69], 0), std::fill(&spoilt[64], &spoilt[69], 0);
    const MaskedAllreduce shared{formatOf(type_, kSum, 2, {.floats = Floats::kSharedExponents}), keys_};
    EXPECT_EQ(shared({bufferOf(ones), bufferOf(spoilt)}), bufferOf(wanted));
  }
}

TEST_P(HearFloats, SubnormalsAddExactlyInAnyFloatingPointMode) {
  const std::vector<Buffer> inputs = {bufferOf({1, binade_ - 1, 5 | sign_, binade_}), bufferOf({2, 1, 3, 1 | sign_})};
  const Buffer wanted = bufferOf({3, binade_, 2 | sign_, binade_ - 1});
  const MaskedAllreduce allreduce{formatOf(type_, kSum, 2), keys_};
  std::fenv_t saved;
  std::fegetenv(&saved);
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);  // flush to zero
#endif
  const Buffer result = allreduce(inputs);
  std::fesetenv(&saved);
  EXPECT_EQ(result, wanted);
}

TEST_P(HearFloats, WithOwnExponentsGarbageNextDoorChangesNothing) {
  const MaskedAllreduce allreduce{formatOf(type_, kSum, 3, {.floats = Floats::kOwnExponents}), keys_};
  std::vector<Buffer> inputs = wideRangingInputs(3, 1500);
  const Buffer wanted = allreduce(inputs);
  for (Buffer& input : inputs) {
    for (size_t i = 1; i < 1500; i += 2) setElement(input, type_, i, random_() | (i % 3 ? 0 : infinity_));
  }
  const Buffer result = allreduce(inputs);
  for (size_t i = 0; i < 1500; i += 2) ASSERT_EQ(elementOf(result, type_, i), elementOf(wanted, type_, i)) << i;
}

TEST_P(HearFloats, ValuesThatOutgrowTheirAgreedExponentDoNotSpoilTheTag) {
  const MaskedAllreduce allreduce{formatOf(type_, kSum, 2), keys_};
  std::vector<Masked> sent = allreduce.mask({2, bufferOf({one_, one_, one_})});
  for (const unsigned rank : {0, 1})
    allreduce.run(PassKind::kMask, rank, bufferOf({nan_, infinity_ | sign_, one_}), sent[rank]);
  EXPECT_EQ(elementOf(allreduce.unmask(allreduce.combine(sent)), type_, 2), real_.encode(2));
}

TEST_P(HearFloats, FixedPointKeepsToTheCallersExponent) {
  for (unsigned ranks = 2; ranks <= 9; ++ranks) {
    std::vector<Buffer> inputs(ranks);
    for (Buffer& input : inputs) input = tameInput(type_, 300, random_);
    checkSum(formatOf(type_, ranks % 2 ? kSum : kAvg, ranks, {true, Floats::kFixedPoint, 2}), inputs);
  }
  for (const uint64_t limit : {uint64_t{1}, uint64_t{4}, binade_, real_.encode(8), infinity_}) {
    const int exponent = limit == infinity_ ? 1024 : ilogbl(static_cast<long double>(real_.decode(limit)));
    const MaskedAllreduce allreduce{formatOf(type_, kSum, 1, {true, Floats::kFixedPoint, exponent}), keys_};
    EXPECT_EQ(allreduce({bufferOf({limit - 1})}), bufferOf({limit - 1}));
    for (const uint64_t beyond : {limit, limit | sign_, infinity_, nan_}) {
      EXPECT_THROW(allreduce({bufferOf({0, beyond, 0})}), std::range_error) << exponent;
    }
  }
}

// Each rank's masking and each step of the reducer round once in the ring, and unmasking rounds once more.
TEST_P(HearFloats, HfpIsWithinItsBounds) {
  constexpr size_t kCount = 300;
  for (unsigned gamma = 0; gamma <= 2; ++gamma) {
    for (const unsigned ranks : {2, 3, 9}) {
      std::vector<Buffer> inputs(ranks);
      for (Buffer& input : inputs) {
        std::vector<double> values(kCount);
        for (double& x : values) x = std::uniform_real_distribution(0.5, 1.0)(random_) * (random_() % 2 ? 1 : -1);
        input = floatsOf(type_, values);
      }
      const auto run = [&](const Format& format) { return MaskedAllreduce{format, keys_, random_()}(inputs); };
      const Buffer products = run(hfp(kProd, ranks, gamma)), sums = run(hfp(kSum, ranks, gamma));
      const Buffer logarithms = run(hfp(kSum, ranks, gamma, Floats::kHfpV2)), means = run(hfp(kAvg, ranks, gamma));
      const Wide last = twoTo(-1 - fractionBits(type_)), ring = last * twoTo(-static_cast<int>(gamma));
      for (size_t i = 0; i < kCount; ++i) {
        Wide product = 1, sum = 0, magnitudes = 0;
        for (const Buffer& input : inputs) {
          product *= valueOf(input, i), sum += valueOf(input, i), magnitudes += magnitudeOf(valueOf(input, i));
        }
        const Wide v1 = 4 * (ranks + 1) * ring * magnitudes + last * magnitudeOf(sum);
        const Wide v2 = 2 * ranks * ring + (ranks + 1) * twoTo(-52) + 2 * last * magnitudeOf(sum);
        SCOPED_TRACE(concat(ranks, " ranks, gamma ", gamma, ", element ", i));
        ASSERT_TRUE(magnitudeOf(valueOf(products, i) / product - 1) <= 2 * ranks * ring + last);
        ASSERT_TRUE(magnitudeOf(valueOf(sums, i) - sum) <= v1);
        ASSERT_TRUE(magnitudeOf(valueOf(means, i) - sum / ranks) <= 2 * v1 / ranks);
        ASSERT_TRUE(magnitudeOf(valueOf(logarithms, i) - sum) <= v2);
      }
    }
  }
}

TEST_P(HearFloats, HfpAtTheEndsOfItsRange) {
  const auto run = [&](const Format& format, uint64_t a, uint64_t b) {
    const Buffer result = MaskedAllreduce{format, keys_, random_()}({bufferOf({a}), bufferOf({b})});
    return valueOf(result, 0);
  };
  const auto near = [&](Wide x, Wide wanted) { return magnitudeOf(x / wanted - 1) < 0.05; };
  const Format sum = hfp(kSum, 2, 2), product = hfp(kProd, 2, 2), v2 = hfp(kSum, 2, 2, Floats::kHfpV2);
  const uint64_t large = infinity_ - binade_ / 2;
  for (int trial = 0; trial < 50; ++trial) {  // the noise's exponent wraps in some
    EXPECT_TRUE(run(sum, 0, 0) == real_.decode(2));
    EXPECT_TRUE(near(run(sum, large, 1), real_.decode(large)));
    EXPECT_TRUE(run(sum, large, large) == real_.decode(infinity_));
    EXPECT_TRUE(near(run(hfp(kAvg, 2, 2), large, large), real_.decode(large)));
    const Wide cancelled = magnitudeOf(run(sum, one_, one_ | sign_)) * twoTo(fractionBits(type_) + 2);
    EXPECT_TRUE(0.5 <= cancelled && cancelled <= 1);
    EXPECT_TRUE(near(run(product, 0, one_), twoTo(-bias_)));
    EXPECT_TRUE(run(product, large, large) < 1);  // it wraps
    const uint64_t half = real_.encode(bias_ / 3.0);
    EXPECT_TRUE(near(run(v2, half | sign_, half | sign_), -2 * real_.decode(half)));
  }
  for (const Format& format : {sum, product, v2}) {
    for (const uint64_t bad : {infinity_, nan_ | sign_}) EXPECT_THROW(run(format, one_, bad), std::range_error);
  }
  EXPECT_THROW(run(v2, real_.encode(0.7 * bias_), 0), std::range_error);
}

TEST_P(HearFloats, HfpsReducerCommutesOnAnyBits) {
  for (unsigned gamma = 0; gamma <= 2; ++gamma) {
    for (const ReduceOp op : {kSum, kProd}) {
      const Buffer a = randomBytes(64000, 1), b = randomBytes(64000, 2);
      Buffer ab = a, ba = b;
      combineInto(ab, b, hfp(op, 2, gamma).codewords());
      combineInto(ba, a, hfp(op, 2, gamma).codewords());
      EXPECT_TRUE(ab == ba) << nameOf(op) << ", gamma " << gamma;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, HearFloats, ::testing::ValuesIn(kFloatTypes),
                         [](const auto& test) { return std::string(nameOf(test.param)); });

}  // namespace
}  // namespace hushring::testing
