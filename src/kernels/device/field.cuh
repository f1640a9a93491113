// GHASH's field in POLYVAL's form (RFC 8452, appendix A), which needs bytes reversed but not bits. The modulus is
// x^128 + x^127 + x^126 + x^121 + 1, and a product carries a factor of x^-128.
#pragma once

#include "kernels/device/ptx.cuh"

namespace hushring::device {

struct alignas(16) Element {
  uint64_t low, high;
};

inline constexpr uint64_t kModulusHigh = 0xC200000000000000;  // x^127 + x^126 + x^121

__device__ inline Element operator^(Element a, Element b) { return {a.low ^ b.low, a.high ^ b.high}; }

// x^128, which multiplies as 1.
__device__ inline Element one() { return {1, kModulusHigh}; }

__device__ inline Element timesX(Element a) {
  const uint64_t carry = -(a.high >> 63);
  return {a.low << 1 ^ (carry & 1), (a.high << 1 | a.low >> 63) ^ (carry & kModulusHigh)};
}

// An element as it is kept in memory.
__device__ inline uint4 pack(Element a) { return fromHalves(a.low, a.high); }
__device__ inline Element unpack(uint4 v) { return {lowHalf(v), highHalf(v)}; }

// An element as a block of GCM.
__device__ inline uint4 reverseBytes(uint4 v) {
  return {swapBytes(v.w), swapBytes(v.z), swapBytes(v.y), swapBytes(v.x)};
}
__device__ inline Element fromBlock(uint4 block) { return unpack(reverseBytes(block)); }
__device__ inline uint4 toBlock(Element a) { return reverseBytes(pack(a)); }

}  // namespace hushring::device
