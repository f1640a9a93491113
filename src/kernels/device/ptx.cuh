// Single PTX instructions. A worker outlives many writes by others, so it reaches global memory only through the strong
// accesses here, which neither L1 nor the read-only cache serves and which the compiler may not repeat or drop.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace hushring::device {

#define HUSHRING_STRONG_ACCESS(Type, suffix, Register, constraint)                                                \
  __device__ inline Type loadRelaxed(const Type* from) {                                                          \
    Register value;                                                                                               \
    asm volatile("ld.relaxed.sys.global." suffix " %0, [%1];" : "=" constraint(value) : "l"(from) : "memory");    \
    return value;                                                                                                 \
  }                                                                                                               \
  __device__ inline Type loadAcquire(const Type* from) {                                                          \
    Register value;                                                                                               \
    asm volatile("ld.acquire.sys.global." suffix " %0, [%1];" : "=" constraint(value) : "l"(from) : "memory");    \
    return value;                                                                                                 \
  }                                                                                                               \
  __device__ inline void storeRelaxed(Type* to, Type value) {                                                     \
    asm volatile("st.relaxed.sys.global." suffix " [%0], %1;" ::"l"(to), constraint(Register{value}) : "memory"); \
  }
HUSHRING_STRONG_ACCESS(uint8_t, "u8", uint32_t, "r")
HUSHRING_STRONG_ACCESS(uint16_t, "u16", uint32_t, "r")
HUSHRING_STRONG_ACCESS(uint32_t, "u32", uint32_t, "r")
HUSHRING_STRONG_ACCESS(uint64_t, "u64", uint64_t, "l")
#undef HUSHRING_STRONG_ACCESS

__device__ inline uint64_t join(uint32_t low, uint32_t high) { return low | uint64_t{high} << 32; }
__device__ inline uint64_t lowHalf(uint4 v) { return join(v.x, v.y); }
__device__ inline uint64_t highHalf(uint4 v) { return join(v.z, v.w); }
__device__ inline uint4 fromHalves(uint64_t low, uint64_t high) { return make_uint4(low, low >> 32, high, high >> 32); }

__device__ inline uint4 loadRelaxed(const uint4* from) {
  uint4 v;
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from)
               : "memory");
  return v;
}

// As two 64-bit elements, since PTX promises that each element appears at once.
__device__ inline void storeRelaxed(uint4* to, uint4 v) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(lowHalf(v)), "l"(highHalf(v)) : "memory");
}

// Only among workers, which all run in the default memory synchronisation domain.
__device__ inline void fenceDevice() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
__device__ inline void fenceSystem() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
// Also orders an earlier store before a later load.
__device__ inline void fenceSystemSequential() { asm volatile("fence.sc.sys;" ::: "memory"); }

__device__ inline uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Spelt out, or the compiler regroups a chain of XORs into more instructions.
__device__ inline uint32_t xor3(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x96;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Unlike __byte_perm, it spends nothing on masking a selector that is not constant.
__device__ inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

template <unsigned kBytes>
__device__ inline uint32_t rotateLeft(uint32_t word) {
  return __byte_perm(word, 0, 0x32103210 >> 4 * (4 - kBytes) & 0xffff);
}

__device__ inline uint32_t swapBytes(uint32_t word) { return __byte_perm(word, 0, 0x0123); }

// With this, __dp4a(word, selector, base) is the address of the 128-byte row that one byte of the word names. It is a
// single instruction, on a pipe that table look-ups otherwise leave idle.
__device__ constexpr uint32_t rowSelector(unsigned byte) { return 128U << 8 * byte; }

__device__ inline uint4 operator^(uint4 a, uint4 b) { return {a.x ^ b.x, a.y ^ b.y, a.z ^ b.z, a.w ^ b.w}; }

}  // namespace hushring::device
