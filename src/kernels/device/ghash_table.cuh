// GHASH's products for toolkits without clmad: by table for the stride, and by integer multiplication for the rest.
#pragma once

#include "kernels/device/field.cuh"
#include "kernels/device/group.cuh"

namespace hushring::device {

// Lies in a group's shared memory, and multiplies by one fixed element, the stride.
//
// The table multiplies 64 bits, and serves both halves of an element, so each group can have its own in 32 KiB. A row
// is a byte's value and a column its position. The eight lanes that shared memory serves together visit the columns in
// different orders, so they never meet in a bank, whatever the data.
class alignas(128) TableGhash {
 public:
  static constexpr const char* kName = "table";

  // For the whole group, which must then synchronise. Entry (v, p) becomes v x^(8p) * stride * x^-64.
  __device__ void setStride(Element stride) {
    const unsigned position = Group::thread() % 8, lowBits = Group::thread() / 8, shift = 8 * position;
    const auto carry = [&](uint64_t word) { return word >> 1 >> (63 - shift); };
    Element bit = fold({stride.low << shift, stride.high << shift | carry(stride.low)});
    bit.high ^= carry(stride.high);

    Element entries[8] = {};
#pragma unroll
    for (unsigned i = 0; i < 5; ++i, bit = timesX(bit)) {
      if (lowBits >> i & 1) entries[0] = entries[0] ^ bit;
    }
#pragma unroll
    for (unsigned known = 1; known < 8; known *= 2, bit = timesX(bit)) {
#pragma unroll
      for (unsigned i = 0; i < known; ++i) entries[known + i] = entries[i] ^ bit;
    }
#pragma unroll
    for (unsigned i = 0; i < 8; ++i) table_[32 * i + lowBits][position] = entries[i];
  }

  // `thread` is Group::thread(). Products that are given one reading of it share the addresses that follow from it, and
  // those take no registers before that reading.
  __device__ Element timesStride(Element a, unsigned thread) const {
    return addProduct(fold(addProduct({}, a.low, thread % 8)), a.high, thread % 8);
  }

  // Karatsuba's method, twice over.
  __device__ static Element multiply(Element a, Element b) {
    const Element low = multiply64(a.low, b.low), high = multiply64(a.high, b.high);
    const Element middle = multiply64(a.low ^ a.high, b.low ^ b.high) ^ low ^ high;
    return fold(fold(low) ^ middle) ^ high;
  }

  __device__ static Element multiply64(uint64_t a, uint64_t b) {
    const uint64_t low = multiply32(a, b), high = multiply32(a >> 32, b >> 32);
    const uint64_t middle = multiply32(a ^ a >> 32, b ^ b >> 32) ^ low ^ high;
    return {low ^ middle << 32, high ^ middle >> 32};
  }

 private:
  // a x^-64
  __device__ static Element fold(Element a) {
    return {a.high ^ a.low << 63 ^ a.low << 62 ^ a.low << 57, a.low ^ a.low >> 1 ^ a.low >> 2 ^ a.low >> 7};
  }

  // start + word * stride * x^-64. At step k a lane visits column k XOR its own number.
  __device__ Element addProduct(Element start, uint64_t word, uint32_t lane) const {
    const uint32_t order = 0x3210 ^ lane * 0x1111;
    const uint32_t column = static_cast<uint32_t>(__cvta_generic_to_shared(table_)) + lane * sizeof(Element);
    uint4 sum = pack(start);
#pragma unroll
    for (unsigned k = 0; k < 8; k += 4) {
      const uint32_t bytes = permute(word, word >> 32, order ^ k * 0x1111);
      sum = addPair<0>(sum, bytes, column ^ k * sizeof(Element));
      sum = addPair<2>(sum, bytes, column ^ k * sizeof(Element));
    }
    return unpack(sum);
  }

  template <unsigned kByte>
  __device__ static uint4 addPair(uint4 sum, uint32_t bytes, uint32_t column) {
    const uint4 a = entry<kByte>(bytes, column), b = entry<kByte + 1>(bytes, column);
    return {xor3(sum.x, a.x, b.x), xor3(sum.y, a.y, b.y), xor3(sum.z, a.z, b.z), xor3(sum.w, a.w, b.w)};
  }

  template <unsigned kByte>
  __device__ static uint4 entry(uint32_t bytes, uint32_t column) {
    uint4 v;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(__dp4a(bytes, rowSelector(kByte), column ^ kByte * sizeof(Element))));
    return v;
  }

  // Integer products of every fourth bit. At most eight terms meet in a bit, so their carries stay in the gaps.
  __device__ static uint64_t multiply32(uint32_t a, uint32_t b) {
    uint64_t product = 0;
#pragma unroll
    for (unsigned phase = 0; phase < 4; ++phase) {
      uint64_t sum = 0;
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) {
        uint64_t term;
        asm("mul.wide.u32 %0, %1, %2;"
            : "=l"(term)
            : "r"(a & 0x11111111U << i), "r"(b & 0x11111111U << (phase - i) % 4));
        sum ^= term;
      }
      product |= sum & 0x1111111111111111ULL << phase;
    }
    return product;
  }

  Element table_[256][8];
};

}  // namespace hushring::device
