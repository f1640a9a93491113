// AES in counter mode, by a table in shared memory. It knows nothing of GCM. A word holds a column of the state, with
// its first byte lowest.
#pragma once

#include "kernels/device/ptx.cuh"
#include "kernels/device/worker.h"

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

// A row of the table has 16 copies of T0's entry and then 16 of T2's, which is T0's rotated by two bytes. A column of a
// round is T0[a] ^ T2[c] ^ rotate(T0[b] ^ T2[d]).
//
// Whenever lanes 0 to 15 read one half of a row, lanes 16 to 31 read the other. So each lane has a bank to itself, and
// no look-up's time depends on a secret. Since the upper lanes swap T0 and T2, their state is *twisted*: each word is
// rotated by two bytes. That costs nothing, as they have their own byte selectors and round keys.
class Aes {
 public:
  struct alignas(128) Table {
    uint4 rows[256 * 8];
  };

  // For all kThreads threads of the block. Fills the table and synchronises the block.
  template <unsigned kThreads>
  __device__ static Aes setUp(Table& table) {
#pragma unroll
    for (unsigned first = 0; first < 256 * 8; first += kThreads) {
      const unsigned i = first + threadIdx.x;
      const uint32_t t0 = kAesSeed.entries[i / 8], entry = i % 8 < 4 ? t0 : rotateLeft<2>(t0);
      table.rows[i] = {entry, entry, entry, entry};
    }
    __syncthreads();
    Aes aes;
    // Every look-up depends on this volatile statement, so none can move above the barrier.
    asm volatile("mad.lo.u32 %0, %1, 4, %2;"
                 : "=r"(aes.column_)
                 : "r"(threadIdx.x % 32), "r"(static_cast<uint32_t>(__cvta_generic_to_shared(&table)))
                 : "memory");
    return aes;
  }

  // For one thread in a lower lane. Expands the key at the start of `keys`, in place.
  __device__ void expandKey(RoundKeys& keys, unsigned rounds) const {
    auto *lower = reinterpret_cast<uint32_t*>(keys[0]), *upper = reinterpret_cast<uint32_t*>(keys[1]);
    const unsigned keyWords = rounds - 6;
    uint32_t word = lower[keyWords - 1], constant = 1;
#pragma unroll 1
    for (unsigned i = keyWords; i < 4 * (rounds + 1); ++i) {
      if (i % 4 == 0) word = substitute(word, word, word, word);
      if ((i & (keyWords - 1)) == 0) {
        word = rotateLeft<3>(word) ^ constant;
        constant = AesSeed::twice(constant);
      }
      lower[i] = word ^= lower[i - keyWords];
    }
    // The first and last keys meet plain blocks. The others enter before mix's rotation.
#pragma unroll 1
    for (unsigned i = 0; i < 4 * (rounds + 1); ++i) {
      word = lower[i];
      const bool plain = i < 4 || i >= 4 * rounds;
      lower[i] = plain ? word : rotateLeft<3>(word);
      upper[i] = plain ? word : rotateLeft<1>(word);
    }
  }

  class Keystream;

 private:
  __device__ static bool twisted() { return threadIdx.x & 16; }
  __device__ static uint32_t twist(uint32_t word) { return twisted() ? rotateLeft<2>(word) : word; }

  // The entry for the byte of `word` that `selector` weights with 128, from the lane's own half or from the other.
  template <bool kOtherHalf>
  __device__ uint32_t lookUp(uint32_t word, uint32_t selector) const {
    uint32_t entry;
    asm("ld.shared.u32 %0, [%1];" : "=r"(entry) : "r"(__dp4a(word, selector, kOtherHalf ? column_ ^ 64 : column_)));
    return entry;
  }
  template <unsigned kByte>
  __device__ static uint32_t selector() {
    return twist(rowSelector(kByte));
  }

  // T0 at byte 0 or 1 of a state word, or T2 at byte 2 or 3.
  template <unsigned kByte>
  __device__ uint32_t term(uint32_t word) const {
    return lookUp<kByte >= 2>(word, selector<kByte>());
  }

  __device__ static uint32_t mix(uint32_t term0, uint32_t term1, uint32_t term2, uint32_t term3, uint32_t key) {
    return xor3(term0, term2, rotateLeft<1>(xor3(term1, term3, key)));
  }

  __device__ uint32_t column(uint32_t a, uint32_t b, uint32_t c, uint32_t d, uint32_t key) const {
    return mix(term<0>(a), term<1>(b), term<2>(c), term<3>(d), key);
  }

  // The S-box of one byte from each state word, not twisted. It is byte 1 of T0's entry, and byte 3 of T2's.
  __device__ uint32_t substitute(uint32_t a, uint32_t b, uint32_t c, uint32_t d) const {
    const uint32_t pair = twisted() ? 0x73 : 0x51;
    return permute(permute(lookUp<false>(a, selector<0>()), lookUp<false>(b, selector<1>()), pair),
                   permute(lookUp<false>(c, selector<2>()), lookUp<false>(d, selector<3>()), pair), 0x5410);
  }

  uint32_t column_;  // the shared address of this lane's word in row 0
};

// The keystream of counter blocks that differ only in byte 14. Rounds 1 and 2 then take 5 look-ups instead of 32.
class Aes::Keystream {
 public:
  // `keys` is in shared memory. `counterBlock` is in memory order, and its byte 14 is ignored.
  __device__ Keystream(Aes aes, const RoundKeys& keys, unsigned rounds, uint4 counterBlock)
      : aes_(aes), keys_(keys[twisted()]), rounds_(rounds) {
    const uint4 k0 = keys_[0], k1 = keys_[1], k2 = keys_[2], first = counterBlock ^ k0;
    const uint4 s = {twist(first.x), twist(first.y), twist(first.z), twist(first.w)};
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

  // The kCount blocks whose byte 14 counts up from `byte14`. They go through the rounds together, so each round key is
  // loaded once for all of them, and one small loop serves both key sizes. Taking the rounds in pairs spares copying
  // the state back after each, for nearly twice the code.
  template <unsigned kCount, bool kInPairs = false>
  __device__ void generate(uint32_t byte14, uint4* blocks) const {
#pragma unroll
    for (unsigned i = 0; i < kCount; ++i) {
      const uint32_t y = round1_ ^ aes_.lookUp<true>((byte14 + i) ^ keyByte14_, rowSelector(0));
      blocks[i] = round2_ ^ uint4{rotateLeft<1>(aes_.term<1>(y)), aes_.term<0>(y), rotateLeft<1>(aes_.term<3>(y)),
                                  aes_.term<2>(y)};
    }
    const uint4* key = keys_ + 3;
    const auto round = [&] {
      const uint4 k = *key++;
#pragma unroll
      for (unsigned i = 0; i < kCount; ++i) {
        const uint4 s = blocks[i];
        blocks[i] = {aes_.column(s.x, s.y, s.z, s.w, k.x), aes_.column(s.y, s.z, s.w, s.x, k.y),
                     aes_.column(s.z, s.w, s.x, s.y, k.z), aes_.column(s.w, s.x, s.y, s.z, k.w)};
      }
    };
    if (kInPairs) round();  // both key sizes have an odd number of these rounds
#pragma unroll 1
    do {
      round();
      if (kInPairs) round();
    } while (key != keys_ + rounds_);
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
  const uint4* keys_;
  unsigned rounds_;
  uint32_t keyByte14_;
  uint32_t round1_;  // column 1 after round 1, less byte 14's term
  uint4 round2_;     // the state after round 2, less that column's terms
};

}  // namespace hushring::device
