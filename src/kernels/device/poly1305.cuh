// Poly1305's arithmetic modulo p = 2^130 - 5 (RFC 8439, section 2.5). No branch or address depends on a value.
#pragma once

#include "kernels/device/ptx.cuh"

namespace hushring::device {

// Five limbs of 26 bits, lowest first. A residue is *short* if no limb is above 2^26 + 64.
struct Residue {
  static constexpr unsigned kLimbs = 5, kBits = 26;
  static constexpr uint32_t kMask = (1U << kBits) - 1;

  uint32_t limbs[kLimbs];

  // 16 little-endian bytes, plus `top` times 2^128. Short.
  __device__ static Residue of(uint4 v, uint32_t top) {
    return {{v.x & kMask, __funnelshift_r(v.x, v.y, 26) & kMask, __funnelshift_r(v.y, v.z, 20) & kMask,
             __funnelshift_r(v.z, v.w, 14) & kMask, __funnelshift_r(v.w, top, 8)}};
  }

  // The residue whose limb i is limb(i).
  template <class Limb>
  __device__ static Residue from(Limb limb) {
    return {{limb(0), limb(1), limb(2), limb(3), limb(4)}};
  }

  __device__ Residue operator+(const Residue& other) const {
    return from([&](unsigned i) { return limbs[i] + other.limbs[i]; });
  }

  // This may be the sum of two short residues. `factor` must be short, and so is the product. A column is then below
  // 22 * 2^53, so its carry fits 32 bits, and the last is below 6 * 2^53, so five times its carry does too.
  __device__ Residue operator*(const Residue& factor) const {
    Residue product;
    uint32_t carry = 0;
#pragma unroll
    for (unsigned k = 0; k < kLimbs; ++k) {
      uint32_t low = carry, high = 0;
#pragma unroll
      for (unsigned i = 0; i < kLimbs; ++i) {
        const uint32_t limb = i <= k ? factor.limbs[k - i] : 5 * factor.limbs[kLimbs + k - i];
        // One wide multiply-add. Written as mad.wide, ptxas would move the additions to the ALU, the busiest pipe.
        asm("mad.lo.cc.u32 %0, %2, %3, %0;\nmadc.hi.u32 %1, %2, %3, %1;"
            : "+r"(low), "+r"(high)
            : "r"(limbs[i]), "r"(limb));
      }
      product.limbs[k] = low & kMask;
      carry = __funnelshift_r(low, high, kBits);
    }
    return product.plusTimes2To130(carry);
  }

  // The same value, short. Limbs may be up to 2^32 - 64.
  __device__ Residue shortened() const {
    Residue result;
    uint32_t carry = 0;
#pragma unroll
    for (unsigned i = 0; i < kLimbs; ++i) {
      result.limbs[i] = (limbs[i] + carry) & kMask;
      carry = (limbs[i] + carry) >> kBits;
    }
    return result.plusTimes2To130(carry);
  }

  // The least residue plus `pad`, modulo 2^128. This must be short, and so is below 2p.
  __device__ uint4 tag(uint4 pad) const {
    uint32_t reachesP = 5;
#pragma unroll
    for (const uint32_t limb : limbs) reachesP = (limb + reachesP) >> kBits;
    const uint64_t x = uint64_t{limbs[0] + 5 * reachesP} + (uint64_t{limbs[1]} << 26) + pad.x;
    const uint64_t y = (x >> 32) + (uint64_t{limbs[2]} << 20) + pad.y;
    const uint64_t z = (y >> 32) + (uint64_t{limbs[3]} << 14) + pad.z;
    return make_uint4(x, y, z, (z >> 32) + (limbs[4] << 8) + pad.w);
  }

 private:
  __device__ Residue plusTimes2To130(uint32_t multiple) const {
    const uint32_t lowest = limbs[0] + 5 * multiple;
    return {{lowest & kMask, limbs[1] + (lowest >> kBits), limbs[2], limbs[3], limbs[4]}};
  }
};

}  // namespace hushring::device
