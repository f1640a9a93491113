// The four floats as exact numbers, decoded and rounded by hand.
#pragma once

#include <algorithm>
#include <cmath>

#include "harness/native/arithmetic_cases.h"

namespace hushring::testing {

// Quadruple precision. Its 113 bits are over twice those of any operand, so rounding to it first changes nothing.
#ifdef __x86_64__
using Wide = __float128;
#else
using Wide = long double;
#endif

class FloatFormat {
 public:
  explicit FloatFormat(DataType type)
      : fraction_(fractionBits(type)),
        sign_(uint64_t{1} << (8 * sizeOf(type) - 1)),
        normal_(uint64_t{1} << fraction_),
        leastExponent_(1 - static_cast<int>(sign_ / normal_ / 2 - 1) - fraction_) {}

  Wide decode(uint64_t bits) const {
    const uint64_t magnitude = bits & (sign_ - 1), fraction = bits % normal_;
    const int exponent = static_cast<int>(magnitude / normal_);
    const long double x = magnitude >= sign_ - normal_ ? (fraction ? NAN : INFINITY)
                          : exponent == 0              ? ldexpl(fraction, leastExponent_)
                                                       : ldexpl(normal_ + fraction, leastExponent_ + exponent - 1);
    return bits & sign_ ? -x : x;
  }

  uint64_t encode(Wide x) const {
    const auto near = static_cast<long double>(x);
    if (std::isnan(near)) return sign_ - 1;
    const uint64_t sign = std::signbit(near) ? sign_ : 0, infinity = sign_ - normal_;
    if (near == 0 || std::isinf(near)) return sign | (near == 0 ? 0 : infinity);
    const int unit = std::max(ilogbl(near) - fraction_, leastExponent_);
    const Wide units = (sign ? -x : x) * ldexpl(1, -unit);
    auto whole = static_cast<uint64_t>(units);
    if (units - whole > 0.5 || (units - whole == 0.5 && whole % 2 == 1)) ++whole;
    return sign | std::min<__uint128_t>(__uint128_t{normal_} * (unit - leastExponent_) + whole, infinity);
  }

 private:
  int fraction_;
  uint64_t sign_, normal_;
  int leastExponent_;
};

}  // namespace hushring::testing
