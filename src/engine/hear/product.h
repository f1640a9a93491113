// The masked product of integers, element by element. An odd mask would leave a value's trailing zeros showing, so the
// low half of a codeword multiplies the odd parts and the high half adds the counts of zeros, each under its own mask.
#pragma once

#include "engine/hear/additive.h"

namespace hushring::hear {

template <class Word, class Half>
struct SplitProduct {
  using Bits = Word;
  // At least as wide as int, so that a product cannot overflow as one.
  using Wide = std::conditional_t<sizeof(Half) == 8, uint64_t, uint32_t>;

  HUSHRING_ELEMENTWISE Bits operator()(Bits a, Bits b) const { return join(low(a) * low(b), high(a) + high(b)); }

  HUSHRING_ELEMENTWISE static Wide low(Bits codeword) { return static_cast<Half>(codeword); }
  HUSHRING_ELEMENTWISE static Wide high(Bits codeword) { return codeword >> 8 * sizeof(Half); }
  HUSHRING_ELEMENTWISE static Bits join(Half odd, Half zeros) { return Bits{zeros} << 8 * sizeof(Half) | odd; }
};

// In both methods `own`, `next` and `pad` are codewords of keystream. An all-zero one leaves the value unchanged.
template <class Narrow, class Word, class Half>
class IntegerProduct {
 public:
  using Plain = Narrow;
  using Codeword = Word;

  HUSHRING_ELEMENTWISE Codeword mask(Plain x, Codeword own, Codeword next) const {
    Wide odd = x, zeros = x == 0;
    stripZeros<kBits / 2>(odd, zeros);
    return Split::join((odd | 1) * (Split::low(own) | 1) * inverse(Split::low(next) | 1),
                       zeros + Split::high(own) - Split::high(next));
  }

  HUSHRING_ELEMENTWISE Plain unmask(Codeword total, Codeword pad) const {
    const Wide zeros = static_cast<Half>(Split::high(total) - Split::high(pad));
    const Wide shifted = Split::low(total) * inverse(Split::low(pad) | 1) << zeros % kBits;
    return zeros < kBits ? shifted : 0;
  }

 private:
  using Split = SplitProduct<Word, Half>;
  using Wide = typename Split::Wide;
  static constexpr unsigned kBits = 8 * sizeof(Plain);

  // By bisection, which vectorises.
  template <unsigned kStep>
  HUSHRING_ELEMENTWISE static void stripZeros(Wide& odd, Wide& zeros) {
    const Wide step = odd % (Wide{1} << kStep) == 0 ? kStep : 0;
    odd >>= step;
    zeros += step;
    if constexpr (kStep > 1) stripZeros<kStep / 2>(odd, zeros);
  }

  // Newton's method: the first guess has five bits right, and each step doubles that.
  template <unsigned kRightBits = 8 * sizeof(Half)>
  HUSHRING_ELEMENTWISE static Wide inverse(Wide odd) {
    if constexpr (kRightBits <= 5) {
      return 3 * odd ^ 2;
    } else {
      const Wide guess = inverse<kRightBits / 2>(odd);
      return guess * (2 - odd * guess);
    }
  }
};

template <class Body>
HUSHRING_ELEMENTWISE void visitIntegerProduct(const Format& format, Body body) {
  if (format.elementBytes == 2) return body(IntegerProduct<uint8_t, uint16_t, uint8_t>{});
  if (format.elementBytes == 4) return body(IntegerProduct<uint8_t, uint32_t, uint16_t>{});
  if (format.elementBytes == 8) return body(IntegerProduct<uint32_t, uint64_t, uint32_t>{});
  body(IntegerProduct<uint64_t, Uint128, uint64_t>{});
}

}  // namespace hushring::hear
