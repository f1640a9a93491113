// GHASH's products by the carry-less multiply-add of CUDA 13.3. ghash_table.cuh has the same interface.
#pragma once

#include "kernels/device/field.cuh"
#include "kernels/device/group.cuh"

namespace hushring::device {

// Lies in a group's shared memory, and multiplies by one fixed element, the stride.
class ClmadGhash {
 public:
  static constexpr const char* kName = "clmad";

  // For the whole group, which must then synchronise.
  __device__ void setStride(Element stride) {
    if (Group::leads()) stride_ = Factor(stride);
  }
  __device__ Element timesStride(Element a, unsigned /*thread*/) const { return stride_.times(a); }

  __device__ static Element multiply(Element a, Element b) { return Factor(b).times(a); }
  __device__ static Element multiply64(uint64_t a, uint64_t b) { return {low(a, b, 0), high(a, b, 0)}; }

 private:
  // One half of the product of a and b, plus c.
  __device__ static uint64_t low(uint64_t a, uint64_t b, uint64_t c) {
    asm("clmad.lo.u64 %0, %1, %2, %3;" : "=l"(c) : "l"(a), "l"(b), "l"(c));
    return c;
  }
  __device__ static uint64_t high(uint64_t a, uint64_t b, uint64_t c) {
    asm("clmad.hi.u64 %0, %1, %2, %3;" : "=l"(c) : "l"(a), "l"(b), "l"(c));
    return c;
  }

  // (word0 + word1 x^64 + word2 x^128) x^-64, with word0 already added into word2.
  __device__ static Element fold(uint64_t word0, uint64_t word1, uint64_t word2) {
    return {low(word0, kModulusHigh, word1), high(word0, kModulusHigh, word2)};
  }

  // With b x^-64 at hand, a product has three words instead of four and needs one fold instead of two.
  struct Factor {
    Element b, folded;

    Factor() = default;
    __device__ explicit Factor(Element value) : b(value), folded(fold(b.low, b.high, b.low)) {}

    __device__ Element times(Element a) const {
      const uint64_t word0 = low(a.high, b.low, low(a.low, folded.low, 0));
      const uint64_t word1 =
          high(a.high, b.low, high(a.low, folded.low, low(a.high, b.high, low(a.low, folded.high, 0))));
      return fold(word0, word1, high(a.high, b.high, high(a.low, folded.high, word0)));
    }
  };

  Factor stride_;
};

}  // namespace hushring::device
