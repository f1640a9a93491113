// AES in counter mode, by tables in shared memory. It knows nothing of GCM.
//
// Each lane has its own copy of a table, in its own bank, so no look-up's time depends on a secret. Words hold a column
// of the state with its first byte lowest.
#pragma once

#include "kernels/ptx.cuh"

namespace hushring::device {

// T0 of FIPS 197's round function: MixColumns of a column that holds only S(x).
struct AesSeed {
  uint32_t entries[256];

  __host__ __device__ static constexpr uint32_t twice(uint32_t x) { return x << 1 ^ (x >> 7) * 0x11b; }

  constexpr AesSeed() : entries{} {
    uint32_t powers[255] = {1};  // of 3, which generates the field
    for (int i = 1; i < 255; ++i) powers[i] = powers[i - 1] ^ twice(powers[i - 1]);
    set(0, 0);
    for (int i = 0; i < 255; ++i) set(powers[i], powers[(255 - i) % 255]);
  }

 private:
  constexpr void set(uint32_t x, uint32_t inverse) {
    const uint32_t wide = inverse * 0x101;
    const uint32_t s = (inverse ^ wide >> 7 ^ wide >> 6 ^ wide >> 5 ^ wide >> 4 ^ 0x63) & 0xff;
    entries[x] = twice(s) | s << 8 | s << 16 | (twice(s) ^ s) << 24;
  }
};
static __device__ constexpr AesSeed kAesSeed;

// T0, and with kTables = 2 also T1, which saves two rotations a column. Rotations stand in for T2 and T3.
template <unsigned kTables>
class Aes {
 public:
  struct Tables {
    uint4 rows[kTables * 256 * 8];
  };

  // For all kThreads threads of the block. Fills the tables and synchronises the block.
  template <unsigned kThreads>
  __device__ static Aes setUp(Tables& tables) {
#pragma unroll
    for (unsigned first = 0; first < 256 * 8; first += kThreads) {
      const unsigned i = first + threadIdx.x;
      const uint32_t t0 = kAesSeed.entries[i / 8], t1 = rotateLeft<1>(t0);
      tables.rows[i] = {t0, t0, t0, t0};
      if constexpr (kTables == 2) tables.rows[256 * 8 + i] = {t1, t1, t1, t1};
    }
    __syncthreads();
    Aes aes;
    // Every look-up depends on this volatile statement, so none can move above the barrier.
    asm volatile("mad.lo.u32 %0, %1, 4, %2;"
                 : "=r"(aes.column_)
                 : "r"(threadIdx.x % 32), "r"(static_cast<uint32_t>(__cvta_generic_to_shared(&tables)))
                 : "memory");
    return aes;
  }

  // For one thread. Expands, in place, the key at the start of `roundKeys`. The keys of all rounds but the first and
  // the last come out rotated by two bytes, as mix wants them.
  __device__ void expandKey(uint4* roundKeys, unsigned rounds) const {
    uint32_t* words = &roundKeys->x;
    const unsigned keyWords = rounds - 6;
    uint32_t word = words[keyWords - 1], constant = 1;
#pragma unroll 1
    for (unsigned i = keyWords; i < 4 * (rounds + 1); ++i) {
      if (i % 4 == 0) word = substitute(word, word, word, word);
      if ((i & (keyWords - 1)) == 0) {
        word = rotateLeft<3>(word) ^ constant;
        constant = AesSeed::twice(constant);
      }
      words[i] = word ^= words[i - keyWords];
    }
#pragma unroll 1
    for (unsigned i = 4; i < 4 * rounds; ++i) words[i] = rotateLeft<2>(words[i]);
  }

  // The keystream of counter blocks that differ only in byte 14. Rounds 1 and 2 then take 5 look-ups, not 32.
  class Keystream {
   public:
    // `counterBlock` is in memory order, and its byte 14 is ignored. `roundKeys` is in shared memory.
    __device__ Keystream(Aes aes, const uint4* roundKeys, unsigned rounds, uint4 counterBlock)
        : aes_(aes), roundKeys_(roundKeys), rounds_(rounds) {
      const uint4 k0 = roundKeys[0], k1 = roundKeys[1], k2 = roundKeys[2];
      const uint4 s = counterBlock ^ k0;
      const uint32_t x = aes.column(s.x, s.y, s.z, s.w, k1.x);
      const uint32_t z = aes.column(s.z, s.w, s.x, s.y, k1.z);
      const uint32_t w = aes.column(s.w, s.x, s.y, s.z, k1.w);
      keyByte14_ = k0.w >> 16;
      round1_ = mix(aes.term<0>(s.y), aes.term<1>(s.z), 0, aes.term<3>(s.x), k1.y);
      round2_ = {mix(aes.term<0>(x), 0, aes.term<2>(z), aes.term<3>(w), k2.x),
                 mix(0, aes.term<1>(z), aes.term<2>(w), aes.term<3>(x), k2.y),
                 mix(aes.term<0>(z), aes.term<1>(w), aes.term<2>(x), 0, k2.z),
                 mix(aes.term<0>(w), aes.term<1>(x), 0, aes.term<3>(z), k2.w)};
    }

    // The kCount blocks whose byte 14 counts up from `byte14`. They go through the rounds together, so each round key
    // is loaded once for all of them, and one small loop serves both key sizes.
    template <unsigned kCount>
    __device__ void generate(uint32_t byte14, uint4* blocks) const {
#pragma unroll
      for (unsigned i = 0; i < kCount; ++i) {
        const uint32_t y = round1_ ^ rotateLeft<2>(aes_.term<0>((byte14 + i) ^ keyByte14_));
        blocks[i] = round2_ ^ uint4{aes_.term<1>(y), aes_.term<0>(y), rotateLeft<2>(aes_.term<3>(y)),
                                    rotateLeft<2>(aes_.term<2>(y))};
      }
      const uint4* key = roundKeys_ + 3;
#pragma unroll 1
      do {
        const uint4 k = *key;
#pragma unroll
        for (unsigned i = 0; i < kCount; ++i) {
          const uint4 s = blocks[i];
          blocks[i] = {aes_.column(s.x, s.y, s.z, s.w, k.x), aes_.column(s.y, s.z, s.w, s.x, k.y),
                       aes_.column(s.z, s.w, s.x, s.y, k.z), aes_.column(s.w, s.x, s.y, s.z, k.w)};
        }
      } while (++key != roundKeys_ + rounds_);
      const uint4 k = *key;
#pragma unroll
      for (unsigned i = 0; i < kCount; ++i) {
        const uint4 s = blocks[i];
        blocks[i] = k ^ uint4{aes_.substitute(s.x, s.y, s.z, s.w), aes_.substitute(s.y, s.z, s.w, s.x),
                              aes_.substitute(s.z, s.w, s.x, s.y), aes_.substitute(s.w, s.x, s.y, s.z)};
      }
    }

    __device__ uint4 block(uint32_t byte14) const {
      uint4 result;
      generate<1>(byte14, &result);
      return result;
    }

   private:
    Aes aes_;
    const uint4* roundKeys_;
    unsigned rounds_;
    uint32_t keyByte14_;
    uint32_t round1_;  // column 1 after round 1, less byte 14's term
    uint4 round2_;     // the state after round 2, less that column's terms
  };

 private:
  template <unsigned kTable, unsigned kByte>
  __device__ uint32_t lookUp(uint32_t word) const {
    uint32_t entry;
    asm("ld.shared.u32 %0, [%1 + %2];" : "=r"(entry) : "r"(rowAddress<kByte>(word, column_)), "n"(kTable * 256 * 128));
    return entry;
  }

  // T0 at an even byte of the word, or T1 at an odd one.
  template <unsigned kByte>
  __device__ uint32_t term(uint32_t word) const {
    if constexpr (kTables == 2) {
      return lookUp<kByte % 2, kByte>(word);
    } else {
      return rotateLeft<kByte % 2>(lookUp<0, kByte>(word));
    }
  }

  __device__ static uint32_t mix(uint32_t term0, uint32_t term1, uint32_t term2, uint32_t term3, uint32_t rotatedKey) {
    return xor3(term0, term1, rotateLeft<2>(xor3(term2, term3, rotatedKey)));
  }

  __device__ uint32_t column(uint32_t a, uint32_t b, uint32_t c, uint32_t d, uint32_t rotatedKey) const {
    return mix(term<0>(a), term<1>(b), term<2>(c), term<3>(d), rotatedKey);
  }

  // The S-box of one byte from each word. It is byte 1 of T0's entry.
  __device__ uint32_t substitute(uint32_t a, uint32_t b, uint32_t c, uint32_t d) const {
    return __byte_perm(__byte_perm(lookUp<0, 0>(a), lookUp<0, 1>(b), 0x51),
                       __byte_perm(lookUp<0, 2>(c), lookUp<0, 3>(d), 0x51), 0x5410);
  }

  uint32_t column_;  // the shared address of this lane's entry 0
};

}  // namespace hushring::device
