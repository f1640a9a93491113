// HFP, the float schemes of "HEAR: Homomorphically Encrypted Allreduce", element by element. Everything is integer
// arithmetic or an explicitly fused operation, so host and device agree. The widths are values, so one copy of the code
// serves all four floats.
#pragma once

#include "engine/hear/additive.h"

namespace hushring::hear::hfp {

inline constexpr uint64_t kOne = uint64_t{1} << 63;

// Never zero. The significand's top bit is set, and its lowest stands for all that were lost below it.
struct Number {
  bool negative;
  int exponent;
  uint64_t significand;
};

HUSHRING_ELEMENTWISE Number normalised(bool negative, int exponent, uint64_t significand) {
#ifdef __CUDACC__
  const int zeros = __clzll(significand);
#else
  const int zeros = __builtin_clzll(significand);
#endif
  return {negative, exponent - zeros, significand << zeros};
}

HUSHRING_ELEMENTWISE uint64_t shiftSticky(uint64_t bits, unsigned by) {
  return by > 63 ? 1 : bits >> by | (bits >> by << by != bits);
}

// To nearest even. `by` is at least 2.
HUSHRING_ELEMENTWISE uint64_t shiftRounding(uint64_t bits, unsigned by) {
  const uint64_t quarters = shiftSticky(bits, by - 2);
  return (quarters + 1 + (quarters >> 2 & 1)) >> 2;
}

HUSHRING_ELEMENTWISE Number operator*(Number a, Number b) {
  const Uint128 product = Uint128{a.significand} * b.significand;
  const bool carries = product >> 127;
  const Uint128 aligned = carries ? product : product << 1;
  return {a.negative != b.negative, a.exponent + b.exponent + carries,
          static_cast<uint64_t>(aligned >> 64) | (static_cast<uint64_t>(aligned) != 0)};
}

HUSHRING_ELEMENTWISE Number operator/(Number a, Number b) {
  const bool borrows = a.significand < b.significand;
#ifdef __CUDACC__  // where a 128-bit division is a large subroutine
  uint64_t quotient = 1, rest = (a.significand << borrows) - b.significand;
#pragma unroll 1
  for (int i = 0; i < 63; ++i) {
    const bool fits = rest >= b.significand - rest;
    rest = 2 * rest - (fits ? b.significand : 0);
    quotient = 2 * quotient + fits;
  }
#else
  const Uint128 dividend = Uint128{a.significand} << (63 + borrows);
  const uint64_t quotient = dividend / b.significand, rest = static_cast<uint64_t>(dividend) - quotient * b.significand;
#endif
  return {a.negative != b.negative, a.exponent - b.exponent - borrows, quotient | (rest != 0)};
}

// An IEEE 754 format.
struct Ieee {
  HUSHRING_ELEMENTWISE static Ieee of(DataType type) {
    if (type == DataType::kFloat16) return {5, 10};
    if (type == DataType::kBfloat16) return {8, 7};
    return type == DataType::kFloat32 ? Ieee{8, 23} : Ieee{11, 52};
  }

  HUSHRING_ELEMENTWISE int bias() const { return (1 << (exponentBits - 1)) - 1; }
  HUSHRING_ELEMENTWISE uint64_t sign() const { return uint64_t{1} << (exponentBits + fractionBits); }
  HUSHRING_ELEMENTWISE uint64_t infinity() const { return sign() - (uint64_t{1} << fractionBits); }

  // Zero reads as the least subnormal.
  HUSHRING_ELEMENTWISE Number read(uint64_t bits) const {
    const uint64_t magnitude = bits & (sign() - 1);
    const int biased = magnitude >> fractionBits, binades = biased > 0 ? biased - 1 : 0;
    const uint64_t significand = magnitude - (static_cast<uint64_t>(binades) << fractionBits) + (magnitude == 0);
    return normalised(bits != magnitude, binades + 1 - bias() + 63 - fractionBits, significand);
  }

  HUSHRING_ELEMENTWISE uint64_t write(Number x) const {
    const int binades = x.exponent + bias() - 1;  // above the subnormals'
    const uint64_t finite = binades < 0 ? shiftRounding(x.significand, 63 - fractionBits - binades)
                                        : shiftRounding(x.significand, 63 - fractionBits) +
                                              (static_cast<uint64_t>(binades) << fractionBits);
    return (x.negative ? sign() : 0) | (x.exponent > bias() ? infinity() : finite);
  }

  int exponentBits, fractionBits;
};

// The ciphertexts: from the top, a sign, an exponent in two's complement that wraps, and a fraction. Higher bits of a
// codeword are written as zeros and ignored, so any keystream reads as noise, and zeros read as 1.
class Ring {
 public:
  HUSHRING_ELEMENTWISE Ring(Ieee plain, bool adds, int gamma)
      : exponentBits_(plain.exponentBits + (adds ? 2 : 0)),
        fractionBits_(plain.fractionBits - (adds ? 2 : 0) + gamma),
        cancelledBinades_(plain.fractionBits + 2) {}

  HUSHRING_ELEMENTWISE Number read(Uint128 codeword) const {
    const auto high = static_cast<uint32_t>(codeword >> fractionBits_);
    return {(high >> exponentBits_ & 1) != 0, wrapped(high),
            kOne | static_cast<uint64_t>(codeword) << (63 - fractionBits_)};
  }

  HUSHRING_ELEMENTWISE Uint128 write(Number x) const {
    const uint64_t rounded = shiftRounding(x.significand, 63 - fractionBits_);
    const uint32_t exponent = modulo(x.exponent + static_cast<int>(rounded >> (fractionBits_ + 1)));
    return Uint128{uint32_t{x.negative} << exponentBits_ | exponent} << fractionBits_ |
           (rounded & ((uint64_t{1} << fractionBits_) - 1));
  }

  HUSHRING_ELEMENTWISE int wrapped(uint32_t exponent) const {
    return static_cast<int32_t>(exponent << (32 - exponentBits_)) >> (32 - exponentBits_);
  }

  // Of the exponents' two differences, the smaller is the shift, and tells which number is the larger.
  HUSHRING_ELEMENTWISE Number add(Number a, Number b) const {
    const uint32_t down = modulo(a.exponent - b.exponent), up = modulo(b.exponent - a.exponent);
    const bool first = down != up ? down < up : down != 0 ? a.exponent > b.exponent : a.significand > b.significand;
    const Number large = first ? a : b, small = first ? b : a;
    const uint64_t aligned = shiftSticky(small.significand, 1 + (first ? down : up));
    const uint64_t sum = large.significand / 2 + (a.negative == b.negative ? aligned : -aligned);
    if (sum == 0) return {false, large.exponent - cancelledBinades_, kOne};
    return normalised(large.negative, large.exponent + 1, sum);
  }

 private:
  HUSHRING_ELEMENTWISE uint32_t modulo(uint32_t exponent) const { return exponent & ((1U << exponentBits_) - 1); }

  int exponentBits_, fractionBits_, cancelledBinades_;
};

// ln 2, and what a double lacks of it.
inline constexpr double kLn2 = 0x1.62e42fefa39efp-1, kLn2Rest = 0x1.abc9e3b39803fp-56;

// The sum of x^(k - kFirst) / k! from k = kFirst to 14.
template <int kFirst, uint64_t kFactorial>
HUSHRING_ELEMENTWISE double exponentialSeries(double x) {
  if constexpr (kFirst == 14) {
    return 1.0 / kFactorial;
  } else {
    return std::fma(exponentialSeries<kFirst + 1, kFactorial*(kFirst + 1)>(x), x, 1.0 / kFactorial);
  }
}

// The sum of 2 x^((k - kFirst) / 2) / k over odd k from kFirst to 21.
template <int kFirst>
HUSHRING_ELEMENTWISE double logarithmSeries(double x) {
  if constexpr (kFirst == 21) {
    return 2.0 / kFirst;
  } else {
    return std::fma(logarithmSeries<kFirst + 2>(x), x, 2.0 / kFirst);
  }
}

// e^x. Written out, because the host's math library and the GPU's would differ in the last place.
HUSHRING_ELEMENTWISE Number exponential(double x) {
  const double binades = std::rint(x * (1 / kLn2)), rest = std::fma(-binades, kLn2Rest, std::fma(-binades, kLn2, x));
  Number power = Ieee::of(DataType::kFloat64).read(bitCast<uint64_t>(exponentialSeries<0, 1>(rest)));
  power.exponent += static_cast<int>(binades);
  return power;
}

HUSHRING_ELEMENTWISE double logarithm(Number x) {
  const int halves = x.significand > 0xb504f333f9de6484;  // the root of 2
  const auto near1 = bitCast<double>(Ieee::of(DataType::kFloat64).write({false, -halves, x.significand}));
  const double ratio = (near1 - 1) / (near1 + 1), binades = x.exponent + halves;
  return std::fma(binades, kLn2, std::fma(ratio, logarithmSeries<1>(ratio * ratio), binades * kLn2Rest));
}

// In both methods `own`, `next` and `pad` are codewords of keystream. An all-zero one leaves the value unchanged.
class Masker {
 public:
  HUSHRING_ELEMENTWISE explicit Masker(const Format& format)
      : scheme_(format.scheme),
        plain_(Ieee::of(format.type)),
        ring_(plain_, scheme_ == Scheme::kHfpSumV1, format.gamma),
        divisor_(format.averages ? format.contributors : 1) {}

  HUSHRING_ELEMENTWISE bool refuses(uint64_t x) const {
    if ((x & (plain_.sign() - 1)) >= plain_.infinity()) return true;
    return scheme_ == Scheme::kHfpSumV2 && std::fabs(toDouble(x)) >= (plain_.bias() - 1) * kLn2;
  }

  HUSHRING_ELEMENTWISE Uint128 mask(uint64_t x, Uint128 own, Uint128 next) const {
    Number value = plain_.read(x);
    if (scheme_ == Scheme::kHfpSumV2) value = exponential(refuses(x) ? 0 : toDouble(x));
    // A product's ring has one binade below this, which keeps a rounding error from wrapping round.
    if (scheme_ == Scheme::kHfpProduct && value.exponent < -plain_.bias())
      value = {value.negative, -plain_.bias(), kOne};
    return ring_.write(value * ring_.read(own) / ring_.read(next));
  }

  HUSHRING_ELEMENTWISE uint64_t unmask(Uint128 total, Uint128 pad) const {
    Number value = ring_.read(total) / ring_.read(pad);
    value.exponent = ring_.wrapped(value.exponent);
    if (scheme_ == Scheme::kHfpSumV2) {
      const double sum = logarithm(value);
      if (sum == 0) return 0;
      value = Ieee::of(DataType::kFloat64).read(bitCast<uint64_t>(sum));
    }
    return plain_.write(divisor_ == 1 ? value : value / normalised(false, 63, divisor_));
  }

 private:
  HUSHRING_ELEMENTWISE double toDouble(uint64_t x) const {
    return bitCast<double>(Ieee::of(DataType::kFloat64).write(plain_.read(x)));
  }

  Scheme scheme_;
  Ieee plain_;
  Ring ring_;
  unsigned divisor_;
};

// The reducer's arithmetic, for a DataType from kFirstHfp on.
class Reducer {
 public:
  HUSHRING_ELEMENTWISE Reducer(DataType type, ReduceOp op)
      : adds_(op == ReduceOp::kSum),
        ring_(Ieee::of(static_cast<DataType>(static_cast<int>(DataType::kFloat16) + index(type) % 4)), adds_,
              index(type) / 4) {}

  HUSHRING_ELEMENTWISE Uint128 operator()(Uint128 left, Uint128 right) const {
    const Number a = ring_.read(left), b = ring_.read(right);
    return ring_.write(adds_ ? ring_.add(a, b) : a * b);
  }

 private:
  HUSHRING_ELEMENTWISE static int index(DataType type) {
    return static_cast<int>(type) - static_cast<int>(DataType::kFirstHfp);
  }

  bool adds_;
  Ring ring_;
};

}  // namespace hushring::hear::hfp
