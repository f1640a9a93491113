// What an Arithmetic does to one element, for the host's loops and the kernel's alike. Elements are passed as their
// bits, and nothing branches, so that a compiler can vectorise the loop around it.
#pragma once

#include <cstring>
#include <type_traits>

#include "engine/reduce.h"

#ifdef __CUDACC__
#define HUSHRING_ELEMENTWISE __device__ __forceinline__
#else
#define HUSHRING_ELEMENTWISE [[gnu::always_inline]] inline
#endif

namespace hushring::elementwise {

template <class To, class From>
HUSHRING_ELEMENTWISE To bitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// All bits but the sign. As a float of any width it is the canonical NaN, which is also the one that GPUs produce.
template <class Bits>
inline constexpr Bits kMagnitude = static_cast<Bits>(~Bits{0}) >> 1;

template <class Word, class Real, Word kInfinityBits>
struct NativeFloat {
  using Bits = Word;
  static constexpr Bits kInfinity = kInfinityBits;

  HUSHRING_ELEMENTWISE static Real widen(Bits bits) { return bitCast<Real>(bits); }
  // NOLINTNEXTLINE(misc-redundant-expression): only a NaN differs from itself
  HUSHRING_ELEMENTWISE static Bits narrow(Real x) { return x != x ? kMagnitude<Bits> : bitCast<Bits>(x); }
};
using Float32 = NativeFloat<uint32_t, float, 0x7f800000>;
using Float64 = NativeFloat<uint64_t, double, 0x7ff0000000000000>;

// The 16-bit floats are worked on as float32. That has over twice their precision, so rounding a sum or a product
// twice gives the same as rounding it once.
struct Float16 {
  using Bits = uint16_t;
  static constexpr Bits kInfinity = 0x7c00;

#ifdef __CUDACC__
  HUSHRING_ELEMENTWISE static float widen(Bits bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  HUSHRING_ELEMENTWISE static Bits narrow(float x) {
    Bits bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return x != x ? kMagnitude<Bits> : bits;
  }
#elif defined(__aarch64__)
  HUSHRING_ELEMENTWISE static float widen(Bits bits) {
    __fp16 half;
    memcpy(&half, &bits, sizeof half);
    return half;
  }
  HUSHRING_ELEMENTWISE static Bits narrow(float x) {
    const __fp16 half = x;
    Bits bits;
    memcpy(&bits, &half, sizeof bits);
    return x != x ? kMagnitude<Bits> : bits;
  }
#else
  // Not _Float16: without F16C its conversions are calls, which are slow and can trap in the x87 unit.
  HUSHRING_ELEMENTWISE static float widen(Bits bits) {
    const int32_t magnitude = bits & kMagnitude<Bits>;
    const auto rebiased = bitCast<uint32_t>(bitCast<float>(magnitude << 13) * 0x1p112F);
    return bitCast<float>((bits & 0x8000U) << 16 | rebiased | (magnitude >= kInfinity ? Float32::kInfinity : 0));
  }
  HUSHRING_ELEMENTWISE static Bits narrow(float x) {
    const auto bits = bitCast<uint32_t>(x);
    const auto magnitude = bitCast<float>(bits & kMagnitude<uint32_t>);
    const uint32_t normal = (bitCast<uint32_t>(magnitude) - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    // The last place of 0.5 is the least subnormal, so the sum does the rounding.
    const uint32_t subnormal = bitCast<uint32_t>(magnitude + 0.5F) - bitCast<uint32_t>(0.5F);
    const uint32_t rounded = magnitude < 0x1p-14F ? subnormal : magnitude < 0x1p16F ? normal : kInfinity;
    return x != x ? kMagnitude<Bits> : (bits >> 16 & 0x8000) | rounded;
  }
#endif
};

struct Bfloat16 {
  using Bits = uint16_t;
  static constexpr Bits kInfinity = 0x7f80;

  HUSHRING_ELEMENTWISE static float widen(Bits bits) { return bitCast<float>(uint32_t{bits} << 16); }
  HUSHRING_ELEMENTWISE static Bits narrow(float x) {
    const auto bits = bitCast<uint32_t>(x);
    return (x != x ? kMagnitude<uint32_t> : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// Sums, products and the bitwise operations do not depend on signedness.
template <class Word, ReduceOp kOp>
struct Wrapping {
  using Bits = Word;
  HUSHRING_ELEMENTWISE Bits operator()(Bits a, Bits b) const {
    if constexpr (kOp == ReduceOp::kSum) return a + b;
    if constexpr (kOp == ReduceOp::kProd) return a * b;
    if constexpr (kOp == ReduceOp::kAnd) return a & b;
    if constexpr (kOp == ReduceOp::kOr) return a | b;
    return a ^ b;
  }
};

template <class Integer, ReduceOp kOp>
struct IntegerExtreme {
  using Bits = std::make_unsigned_t<Integer>;
  HUSHRING_ELEMENTWISE Bits operator()(Integer a, Integer b) const {
    return kOp == ReduceOp::kMax ? (a < b ? b : a) : (a < b ? a : b);
  }
};

// Multiplying by the reciprocal, which was rounded down, gives the quotient or one less.
template <class Integer>
struct IntegerQuotient {
  using Bits = std::make_unsigned_t<Integer>;
  using Word = std::conditional_t<sizeof(Integer) == 8, uint64_t, uint32_t>;

  HUSHRING_ELEMENTWISE Bits operator()(Integer a, Integer) const {
    Word sign = 0;
    if constexpr (std::is_signed_v<Integer>) sign = a < 0 ? ~Word(0) : 0;  // nvcc 12.0 cannot discard braces here
    const Word magnitude = (static_cast<Word>(a) ^ sign) - sign;
    const Word estimate = highProduct(magnitude, static_cast<Word>(reciprocal >> (64 - 8 * sizeof(Word))));
    return ((estimate + (magnitude - estimate * divisor >= divisor)) ^ sign) - sign;
  }

  HUSHRING_ELEMENTWISE static uint32_t highProduct(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
  HUSHRING_ELEMENTWISE static uint64_t highProduct(uint64_t a, uint64_t b) { return __uint128_t{a} * b >> 64; }

  uint64_t reciprocal;
  uint32_t divisor;
};

template <class Float, ReduceOp kOp>
struct Rounding {
  using Bits = typename Float::Bits;
  HUSHRING_ELEMENTWISE Bits operator()(Bits a, Bits b) const {
    return Float::narrow(kOp == ReduceOp::kSum ? Float::widen(a) + Float::widen(b) : Float::widen(a) * Float::widen(b));
  }
};

// As signed integers, floats are in order, except that two negative ones are the wrong way round.
template <class Float, ReduceOp kOp>
struct FloatExtreme {
  using Bits = typename Float::Bits;
  using Signed = std::make_signed_t<Bits>;

  HUSHRING_ELEMENTWISE Bits operator()(Signed a, Signed b) const {
    const Signed low = a < b ? a : b, high = a < b ? b : a;
    const Bits chosen = kOp == ReduceOp::kMax ? (high < 0 ? low : high) : (high < 0 ? high : low);
    return isNan(a) | isNan(b) ? kMagnitude<Bits> : chosen;
  }
  HUSHRING_ELEMENTWISE static int isNan(Signed x) {
    return static_cast<Signed>(x & kMagnitude<Bits>) > static_cast<Signed>(Float::kInfinity);
  }
};

template <class Float, ReduceOp kOp>
struct NumberExtreme {
  using Bits = typename Float::Bits;
  using Extreme = FloatExtreme<Float, kOp>;

  HUSHRING_ELEMENTWISE Bits operator()(Bits a, Bits b) const {
    return Extreme{}(Extreme::isNan(a) ? b : a, Extreme::isNan(b) ? a : b);
  }
};

template <class Float>
struct FloatQuotient {
  using Bits = typename Float::Bits;
  HUSHRING_ELEMENTWISE Bits operator()(Bits a, Bits) const { return Float::narrow(Float::widen(a) / divisor); }

  uint32_t divisor;
};

// A float with k more binades at the top, in the same number of bits, where 2^k is at least twice the number of
// addends. Large values are held divided by 2^k. The lowest k + 1 binades are held as they are, so that no small value
// underflows and subnormals add exactly. The 2k binades above those make the room: they have one bit less.
template <class Float>
class WideFloat {
 public:
  using Bits = typename Float::Bits;

  HUSHRING_ELEMENTWISE explicit WideFloat(uint32_t addends) : addends_(addends) {}

  HUSHRING_ELEMENTWISE Bits widen(Bits x) const {
    const Bits excess = excessOf(x), half = excess >> 1, saved = half + (excess & 1 & ~half);  // ties to even
    return isFinite(x) ? x - (saved < room() ? saved : room()) : x;
  }

  // If only one operand is small it vanishes in the sum, so it needs no conversion.
  HUSHRING_ELEMENTWISE Bits add(Bits a, Bits b) const {
    const bool smallA = isSmall(a), smallB = isSmall(b), small = smallA & smallB;  // with no branch
    const Bits sum = Rounding<Float, ReduceOp::kSum>{}(small ? narrow(a) : a, small ? narrow(b) : b);
    return small ? widen(sum) : sum;
  }

  // The mean of finite values is finite, even if their sum was rounded up.
  HUSHRING_ELEMENTWISE Bits average(Bits sum) const {
    const bool large = !isSmall(sum), finite = isFinite(sum), scaled = large & finite;
    const Bits quotient = FloatQuotient<Float>{addends_}(isSmall(sum) ? narrow(sum) : sum, 0);
    const Bits left = Float::kInfinity - 1 - (quotient & kMagnitude<Bits>);
    return scaled ? quotient + (left < room() ? left : room()) : quotient;
  }

 private:
  static constexpr Bits kBinade = Float::kInfinity & -Float::kInfinity;

  // k binades.
  HUSHRING_ELEMENTWISE Bits room() const {
#ifdef __CUDACC__
    return (33 - __clz(addends_ - 1)) * kBinade;
#else
    return (64 - __builtin_clzll(2ULL * addends_ - 1)) * kBinade;
#endif
  }

  HUSHRING_ELEMENTWISE static bool isFinite(Bits x) { return (x & kMagnitude<Bits>) < Float::kInfinity; }
  HUSHRING_ELEMENTWISE static bool isSmall(Bits x) { return (x & kMagnitude<Bits>) < Float::kInfinity / 2; }

  // How far the magnitude's bits are past those that are held as they are.
  HUSHRING_ELEMENTWISE Bits excessOf(Bits x) const {
    const Bits magnitude = x & kMagnitude<Bits>, kept = room() + kBinade;
    return magnitude > kept ? magnitude - kept : 0;
  }
  HUSHRING_ELEMENTWISE Bits narrow(Bits small) const {
    const Bits excess = excessOf(small);
    return small + (excess < room() ? excess : room());
  }

  uint32_t addends_;
};

template <class Float, Arithmetic::Kind kKind>
struct WideStep {
  using Bits = typename Float::Bits;
  HUSHRING_ELEMENTWISE Bits operator()(Bits a, Bits b) const {
    if constexpr (kKind == Arithmetic::Kind::kWiden) return wide.widen(a);
    if constexpr (kKind == Arithmetic::Kind::kAverage) return wide.average(a);
    return wide.add(a, b);
  }

  WideFloat<Float> wide;
};

// Whether the formula widens float16 to float32 or averages it back. That changes the element size, so visit() does not
// handle it, and callers use the two functions below.
HUSHRING_ELEMENTWISE bool resizes(const Formula& formula) {
  return formula.type == DataType::kFloat16 && formula.kind >= Arithmetic::Kind::kWiden;
}
HUSHRING_ELEMENTWISE uint32_t widenHalf(uint16_t x) { return Float32::narrow(Float16::widen(x)); }
HUSHRING_ELEMENTWISE uint16_t averageHalves(uint32_t sum, uint32_t addends) {
  const uint16_t mean = Float16::narrow(Float32::widen(sum) / addends);
  const bool overflowed =
      ((mean & kMagnitude<uint16_t>) == Float16::kInfinity) & ((sum & kMagnitude<uint32_t>) < Float32::kInfinity);
  return mean - overflowed;
}

template <class Signed, class Body>
HUSHRING_ELEMENTWISE void visitInteger(const Formula& formula, bool isSigned, Body& body) {
  using Bits = std::make_unsigned_t<Signed>;
  if (formula.kind == Arithmetic::Kind::kDivide) {
    return isSigned ? body(IntegerQuotient<Signed>{formula.reciprocal, formula.divisor})
                    : body(IntegerQuotient<Bits>{formula.reciprocal, formula.divisor});
  }
  switch (formula.op) {
    case ReduceOp::kMax:
      return isSigned ? body(IntegerExtreme<Signed, ReduceOp::kMax>{}) : body(IntegerExtreme<Bits, ReduceOp::kMax>{});
    case ReduceOp::kMin:
      return isSigned ? body(IntegerExtreme<Signed, ReduceOp::kMin>{}) : body(IntegerExtreme<Bits, ReduceOp::kMin>{});
    case ReduceOp::kProd:
      return body(Wrapping<Bits, ReduceOp::kProd>{});
    default:
      return body(Wrapping<Bits, ReduceOp::kSum>{});
  }
}

template <class Float, class Body>
HUSHRING_ELEMENTWISE void visitFloat(const Formula& formula, Body& body) {
  if (formula.kind == Arithmetic::Kind::kDivide) return body(FloatQuotient<Float>{formula.divisor});
  if constexpr (!std::is_same_v<Float, Float16>) {
    using Kind = Arithmetic::Kind;
    if (formula.kind != Kind::kCombine || formula.op == ReduceOp::kWideSum) {
      const WideFloat<Float> wide(formula.divisor);
      if (formula.kind == Kind::kWiden) return body(WideStep<Float, Kind::kWiden>{wide});
      if (formula.kind == Kind::kAverage) return body(WideStep<Float, Kind::kAverage>{wide});
      return body(WideStep<Float, Kind::kCombine>{wide});
    }
  }
  switch (formula.op) {
    case ReduceOp::kMaxNumber:
      return body(NumberExtreme<Float, ReduceOp::kMax>{});
    case ReduceOp::kMinNumber:
      return body(NumberExtreme<Float, ReduceOp::kMin>{});
    case ReduceOp::kMax:
      return body(FloatExtreme<Float, ReduceOp::kMax>{});
    case ReduceOp::kMin:
      return body(FloatExtreme<Float, ReduceOp::kMin>{});
    case ReduceOp::kProd:
      return body(Rounding<Float, ReduceOp::kProd>{});
    default:
      return body(Rounding<Float, ReduceOp::kSum>{});
  }
}

// Calls `body` with the function of two elements that does what the formula says. Its member Bits is the
// elements' type, and for the bitwise operations that is `AnyBits`.
template <class AnyBits, class Body>
HUSHRING_ELEMENTWISE void visit(const Formula& formula, Body body) {
  if (formula.kind == Arithmetic::Kind::kCombine && formula.op >= ReduceOp::kAnd && formula.op <= ReduceOp::kXor) {
    if (formula.op == ReduceOp::kAnd) return body(Wrapping<AnyBits, ReduceOp::kAnd>{});
    if (formula.op == ReduceOp::kOr) return body(Wrapping<AnyBits, ReduceOp::kOr>{});
    return body(Wrapping<AnyBits, ReduceOp::kXor>{});
  }
  switch (formula.type) {
    case DataType::kInt8:
    case DataType::kUint8:
      return visitInteger<int8_t>(formula, formula.type == DataType::kInt8, body);
    case DataType::kInt32:
    case DataType::kUint32:
      return visitInteger<int32_t>(formula, formula.type == DataType::kInt32, body);
    case DataType::kInt64:
    case DataType::kUint64:
      return visitInteger<int64_t>(formula, formula.type == DataType::kInt64, body);
    case DataType::kFloat16:
      return visitFloat<Float16>(formula, body);
    case DataType::kFloat32:
      return visitFloat<Float32>(formula, body);
    case DataType::kFloat64:
      return visitFloat<Float64>(formula, body);
    case DataType::kBfloat16:
      return visitFloat<Bfloat16>(formula, body);
    default:  // hear/combine.h has the rest
      return;
  }
}

}  // namespace hushring::elementwise
