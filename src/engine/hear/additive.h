// The schemes whose masks are added or XORed, element by element: how a value becomes a codeword and a total becomes a
// value. Like elementwise.h it is for the host's loops and the kernel's alike, and does not branch on data.
#pragma once

#include <cmath>

#include "engine/elementwise.h"
#include "engine/hear/format.h"

namespace hushring::hear {

using elementwise::bitCast;
using Uint128 = unsigned __int128;

// The parameters of a float format. A finite value with the biased exponent e is below 2^(e + 1 - kBias).
template <class Float>
struct Shape {
  using Bits = typename Float::Bits;
  static constexpr int kFractionBits = __builtin_ctzll(Float::kInfinity);
  static constexpr int kBias = (Float::kInfinity >> kFractionBits) / 2;
  // Every value is a multiple of 2^-kFinestShift.
  static constexpr int kFinestShift = kBias - 1 + kFractionBits;
};

// The three highest codes of an exponent. Those of the infinities OR to NaN's.
template <class Code>
inline constexpr Code kNanCode = static_cast<Code>(~0U);
template <class Code>
inline constexpr Code kMinusInfinityCode = kNanCode<Code> - 1;
template <class Code>
inline constexpr Code kInfinityCode = kNanCode<Code> - 2;

// A finite value whose code is c is below 2^(c + kBase).
template <class Float>
struct ExponentCodes : Shape<Float> {
  using Bits = typename Float::Bits;
  using Code = std::conditional_t<sizeof(Bits) == 8, uint16_t, uint8_t>;
  // Eight exponent bits would fill a byte, so their three lowest values share a code.
  static constexpr int kMerged = Shape<Float>::kBias == 127 ? 2 : 0;
  static constexpr int kBase = kMerged + 1 - Shape<Float>::kBias;
  // A codeword has no signed zero, so the lowest per-element code is reserved for -0. It survives the merge only if
  // every contributor's value is -0.
  static constexpr Code kMinusZeroCode = 0;

  HUSHRING_ELEMENTWISE static Code own(Bits x) {
    const Bits magnitude = x & elementwise::kMagnitude<Bits>;
    const Code special = magnitude > Float::kInfinity ? kNanCode<Code>
                         : x == magnitude             ? kInfinityCode<Code>
                                                      : kMinusInfinityCode<Code>;
    const Code finite = shared(magnitude), least = magnitude == 0 && x != 0 ? kMinusZeroCode : kMinusZeroCode + 1;
    return magnitude >= Float::kInfinity ? special : finite > least ? finite : least;
  }
  // The code that a group of elements shares, from its largest magnitude.
  HUSHRING_ELEMENTWISE static Code shared(Bits magnitude) {
    const int biased = magnitude >> Shape<Float>::kFractionBits;
    return magnitude >= Float::kInfinity ? kNanCode<Code> : (biased > kMerged ? biased : kMerged) - kMerged;
  }
};

template <class Code>
struct MergeExponents {
  using Bits = Code;
  HUSHRING_ELEMENTWISE Code operator()(Code a, Code b) const {
    const Code low = a < b ? a : b, high = a < b ? b : a;
    return low >= kInfinityCode<Code> ? a | b : high;
  }
};

// A codec turns a Plain into a Codeword and back. Codecs of floats take the exponent E, with |x| < 2^E.

template <class Narrow, class Wide>
struct Widened {
  using Plain = Narrow;
  using Codeword = Wide;
  static constexpr bool kScales = false;

  HUSHRING_ELEMENTWISE Codeword encode(Plain x, int) const { return static_cast<std::make_signed_t<Plain>>(x); }
  HUSHRING_ELEMENTWISE Plain decode(Codeword total, int) const { return total; }
};

// Two 64-bit codewords: the low half, and the high half with its sign.
struct Halved {
  using Plain = uint64_t;
  using Codeword = Uint128;
  static constexpr bool kScales = false;

  HUSHRING_ELEMENTWISE Codeword encode(Plain x, int) const {
    return Codeword{static_cast<uint64_t>(static_cast<int64_t>(x) >> 32)} << 64 | static_cast<uint32_t>(x);
  }
  HUSHRING_ELEMENTWISE Plain decode(Codeword total, int) const {
    return static_cast<uint64_t>(total) + (static_cast<uint64_t>(total >> 64) << 32);
  }
};

template <class Float, class Word>
class FixedPoint {
 public:
  using Plain = typename Float::Bits;
  using Codeword = Word;
  using Codes = ExponentCodes<Float>;
  static constexpr bool kScales = true;

  HUSHRING_ELEMENTWISE explicit FixedPoint(const Format& format)
      : fraction_(8 * sizeof(Codeword) - 1 - headroom(format.contributors)),
        largest_(below(twoTo<Real>(fraction_))),
        divisor_(format.contributors),
        ownExponents_(format.ownExponents),
        roundsToOdd_(format.ownExponents && format.contributors == 2) {}

  // The clamp keeps the total from wrapping whatever x is, NaN included.
  HUSHRING_ELEMENTWISE Codeword encode(Plain x, int exponent) const {
    Real scaled = timesTwoTo<Real>(Float::widen(x), shiftFor(exponent));
    scaled = scaled < largest_ ? scaled : largest_;
    scaled = scaled > -largest_ ? scaled : -largest_;
    const Real whole = std::rint(scaled);
    const auto nearest = static_cast<std::conditional_t<sizeof(Codeword) == 8, int64_t, int32_t>>(whole);
    // With no conditional, which GCC would merge with the clamp's into a slower vector loop.
    return (nearest - (int{whole > scaled} & roundsToOdd_)) | (int{whole != scaled} & roundsToOdd_);
  }

  HUSHRING_ELEMENTWISE bool exceeds(Plain x, int exponent) const {
    return !(std::fabs(timesTwoTo<Real>(Float::widen(x), shiftFor(exponent))) <
             twoTo<Real>(exponent + shiftFor(exponent)));
  }

  HUSHRING_ELEMENTWISE Plain decode(Codeword total, int exponent) const {
    if constexpr (sizeof(Codeword) == sizeof(Plain)) {  // either the conversion or the narrowing is exact
      const Real value = static_cast<std::make_signed_t<Codeword>>(total);
      return unlessSpecial(Float::narrow(timesTwoTo<Real>(value, -shiftFor(exponent))), exponent);
    } else {
      return unlessSpecial(roundOnce(timesTwoTo<double>(toDouble(total), -shiftFor(exponent))), exponent);
    }
  }

  HUSHRING_ELEMENTWISE Plain decodeAverage(Codeword total, int exponent) const {
    return unlessSpecial(roundOnce(timesTwoTo<double>(toDouble(total) / divisor_, -shiftFor(exponent))), exponent);
  }

 private:
  using Real = std::conditional_t<sizeof(Codeword) == 8, double, float>;

  HUSHRING_ELEMENTWISE Plain unlessSpecial(Plain finite, int exponent) const {
    using Code = typename Codes::Code;
    constexpr auto kMinusZero = static_cast<Plain>(~elementwise::kMagnitude<Plain>);
    const int code = exponent - Codes::kBase;
    const Plain special = code == kInfinityCode<Code>        ? Float::kInfinity
                          : code == kMinusInfinityCode<Code> ? Float::kInfinity | kMinusZero
                                                             : elementwise::kMagnitude<Plain>;
    return code >= kInfinityCode<Code>                         ? special
           : (ownExponents_ & (code == Codes::kMinusZeroCode)) ? kMinusZero
                                                               : finite;
  }

  HUSHRING_ELEMENTWISE static int headroom(unsigned contributors) {
#ifdef __CUDACC__
    return 31 - __clz(2 * contributors - 1);
#else
    return 31 - __builtin_clz(2 * contributors - 1);
#endif
  }

  // A codeword's unit is never finer than the least subnormal, so a subnormal total is exact.
  HUSHRING_ELEMENTWISE int shiftFor(int exponent) const {
    const int shift = fraction_ - (exponent < Codes::kBias + 1 ? exponent : Codes::kBias + 1);
    return shift < Codes::kFinestShift ? shift : Codes::kFinestShift;
  }

  template <class R>
  HUSHRING_ELEMENTWISE static R twoTo(int power) {
    if constexpr (sizeof(R) == 4) {
      return bitCast<float>((power + 127) << 23);
    } else {
      return bitCast<double>(int64_t{power + 1023} << 52);
    }
  }
  template <class R>
  HUSHRING_ELEMENTWISE static R timesTwoTo(R x, int power) {
    if constexpr (Codes::kFinestShift < (sizeof(R) == 4 ? 127 : 1023)) {
      return x * twoTo<R>(power);
    } else {
      return x * twoTo<R>(power >> 1) * twoTo<R>(power - (power >> 1));
    }
  }
  // The largest integer below a power of two that a Real holds.
  HUSHRING_ELEMENTWISE static Real below(Real power) {
    using Bits = std::conditional_t<sizeof(Real) == 8, uint64_t, uint32_t>;
    return std::floor(bitCast<Real>(bitCast<Bits>(power) - 1));
  }

  // Drops the low bits, and sets the lowest that is left if any was set. Rounding that to two or more bits fewer gives
  // what rounding the original would.
  template <unsigned kDropped>
  HUSHRING_ELEMENTWISE static uint64_t roundToOdd(uint64_t bits) {
    constexpr uint64_t kLow = (uint64_t{1} << kDropped) - 1;
    return (bits | ((bits & kLow) + kLow)) & ~kLow;
  }
  HUSHRING_ELEMENTWISE static double toDouble(Codeword total) {
    if constexpr (sizeof(Codeword) == 8 && sizeof(Plain) < 8) {
      total = total + (Codeword{1} << 53) < Codeword{1} << 54 ? total : roundToOdd<11>(total);
    }
    return static_cast<std::make_signed_t<Codeword>>(total);
  }
  HUSHRING_ELEMENTWISE static Plain roundOnce(double x) {
    if constexpr (sizeof(Plain) == 2) x = bitCast<double>(roundToOdd<53 - 13>(bitCast<uint64_t>(x)));
    return Float::narrow(x);
  }

  int fraction_;
  Real largest_;
  double divisor_;
  int ownExponents_;
  // Set for two contributors with per-element exponents. The larger value is then encoded exactly, and rounding the
  // smaller to odd gives the same result as adding the floats. Rounding it to nearest would round twice.
  int roundsToOdd_;
};

HUSHRING_ELEMENTWISE bool isAdditive(const Format& format) {
  return format.scheme != Scheme::kIntegerProduct && format.scheme < Scheme::kHfpProduct;
}

// Integers divide their result, as a plain allreduce does. Floats divide before they round, so a sum cannot overflow.
HUSHRING_ELEMENTWISE bool dividesAfterwards(const Format& format) {
  return format.averages && format.scheme == Scheme::kIntegerSum;
}

// Calls `body` with the float that `type` names.
template <class Body>
HUSHRING_ELEMENTWISE void visitFloat(DataType type, Body body) {
  if (type == DataType::kFloat16) return body(elementwise::Float16{});
  if (type == DataType::kBfloat16) return body(elementwise::Bfloat16{});
  if (type == DataType::kFloat32) return body(elementwise::Float32{});
  body(elementwise::Float64{});
}

// Calls `body` with the codec of an additive format whose codewords are not simply its elements.
template <class Body>
HUSHRING_ELEMENTWISE void visitCodec(const Format& format, Body body) {
  if (format.scheme == Scheme::kIntegerSum) {
    if (format.elementBytes == 2) return body(Widened<uint8_t, uint16_t>{});
    if (format.elementBytes == 4) return body(Widened<uint8_t, uint32_t>{});
    if (format.elementBytes == 8) return body(Widened<uint32_t, uint64_t>{});
    return body(Halved{});
  }
  visitFloat(format.type, [&]<class Float>(Float) {
    using Bits = typename Float::Bits;
    if constexpr (sizeof(Bits) < 8) {
      using Wide = std::conditional_t<sizeof(Bits) == 2, uint32_t, uint64_t>;
      if (format.elementBytes == sizeof(Wide)) return body(FixedPoint<Float, Wide>(format));
    }
    body(FixedPoint<Float, Bits>(format));
  });
}

}  // namespace hushring::hear
