// The tags of a batch's blocks. A block is 2 to 16 whole warps' worth of vectors, so a batch has 32 warps' sums.
#pragma once

#include "engine/hear/hash.h"
#include "kernels/device/field.cuh"
#include "kernels/device/hear/vector.cuh"

namespace hushring::device {

// Lies in a group's shared memory. Every method is for the whole group.
template <class Ghash>
class GroupTags {
 public:
  static constexpr unsigned kKeyVectors = hear::kHashKeyBytes / sizeof(uint4);

  // `keyAt` gives the address of each 16 bytes of the key. They are laid out so that a warp reads consecutive ones.
  // The group must then synchronise.
  template <class KeyAt>
  __device__ void loadKey(PackedFormat format, KeyAt keyAt) {
    const unsigned lgShare = hashOf(format) == hear::Hash::kNarrow ? 3 - format.lgElementBytes() : 0;
#pragma unroll
    for (unsigned first = 0; first < kKeyVectors; first += kGroupThreads) {
      const unsigned spread = (first + Group::thread()) << lgShare;
      key_[first + Group::thread()] = loadRelaxed(keyAt(spread % kKeyVectors + spread / kKeyVectors));
    }
  }

  // In the first warp, each lane has the tag of one of the 32 sums: its address, or null if that is outside the job.
  __device__ static uint4* tagOfLane(PackedFormat format, const Job& job, int start) {
    const int vector = start + static_cast<int>(Group::lane() * kWarpThreads);
    const bool inside =
        vector >= 0 && (vector & -(1 << lgBlockVectors(format))) << format.lgVectorElements() < job.bytes;
    return Group::thread() < kWarpThreads && inside ? vectors(job.pass.tags) + (vector >> lgBlockVectors(format))
                                                    : nullptr;
  }

  // Codewords outside the job must be zeros. Consecutive batches differ in `parity`.
  __device__ void write(PackedFormat format, const Rows& codewords, unsigned parity, uint4* tag) {
    hashRows(format, codewords, parity);
    Group::sync();
    if (Group::thread() >= kWarpThreads) return;
    const uint4 total = totalOfBlock(format, sums_[parity][Group::lane()]);
    if (tag && Group::lane() % warpsInBlock(format) == 0) storeRelaxed(tag, total);
  }

  // `tag` is what tagOfLane points to, or zeros. Returns a bit for each of this thread's rows whose block is genuine.
  __device__ unsigned check(PackedFormat format, const Rows& codewords, unsigned parity, uint4 tag) {
    hashRows(format, codewords, parity);
    if (Group::thread() < kWarpThreads) expected_[parity][Group::lane()] = tag;
    Group::sync();
    const uint4 difference = totalOfBlock(format, sums_[parity][Group::lane()]) ^ expected_[parity][Group::lane()];
    const unsigned genuine = __ballot_sync(~0U, (difference.x | difference.y | difference.z | difference.w) == 0);
    // Bits 0, 8, 16 and 24 become bits 0 to 3.
    return (genuine >> Group::thread() / kWarpThreads & 0x01010101) * 0x10204080 >> 28;
  }

 private:
  __device__ static hear::Hash hashOf(PackedFormat format) { return hear::hashOf(format.unpack()); }
  __device__ static unsigned lgBlockVectors(PackedFormat format) { return 6 + min(format.lgElementBytes(), 3U); }
  __device__ static unsigned warpsInBlock(PackedFormat format) { return (1 << lgBlockVectors(format)) / kWarpThreads; }

  __device__ void hashRows(PackedFormat format, const Rows& codewords, unsigned parity) {
#pragma unroll
    for (unsigned row = 0; row < kBatchRows; ++row) {
      const unsigned vector = row * kGroupThreads + Group::thread();
      const uint4 sum = sumOfWarp(format, codewords[row], &key_[vector % (1 << lgBlockVectors(format))]);
      if (Group::lane() == 0) sums_[parity][vector / kWarpThreads] = sum;
    }
  }

  __device__ __noinline__ static uint4 sumOfWarp(PackedFormat format, uint4 codewords, const uint4* key) {
    __builtin_assume(__isShared(key));
    if (hashOf(format) == hear::Hash::kCarryless) {
      Element sum = {};
      uint4 k = *key;
#pragma unroll 1
      for (unsigned half = 0; half < 2; ++half, k = {k.z, k.w}, codewords = {codewords.z, codewords.w}) {
        sum = sum ^ Ghash::multiply64(lowHalf(k), lowHalf(codewords));
      }
      return Group::xorWarp(pack(sum));
    }
    if (hashOf(format) == hear::Hash::kWide) {
      const uint4 k = *key;
      const Uint128 sum =
          hear::wideTerm(lowHalf(k), lowHalf(codewords)) + hear::wideTerm(highHalf(k), highHalf(codewords));
      return split(addWarp(sum) + (addWarp(sum >> 64) << 64));
    }
    const uint4 sums =
        format.elementBytes() == 2 ? narrowSums<int16_t>(codewords, key) : narrowSums<int32_t>(codewords, key);
    return fromHalves(addWarp(lowHalf(sums)), addWarp(highHalf(sums)));
  }

  template <class Codeword>
  __device__ static uint4 narrowSums(uint4 codewords, const uint4* key) {
    constexpr unsigned kPairs = sizeof codewords / sizeof(Codeword) / 2;
    uint64_t low = 0, high = 0;
#pragma unroll
    for (unsigned pair = 0; pair < kPairs; ++pair) {
      const uint4 k = key[pair * kKeyVectors / kPairs];
      const Codeword first = item<Codeword>(codewords, 2 * pair), second = item<Codeword>(codewords, 2 * pair + 1);
      low += hear::narrowTerm(k.x, first) + hear::narrowTerm(k.z, second);
      high += hear::narrowTerm(k.y, first) + hear::narrowTerm(k.w, second);
    }
    return fromHalves(low, high);
  }

  // Sums x over the warp. The instruction adds 32 bits, so x goes in 24-bit pieces that leave room for the carries.
  __device__ static Uint128 addWarp(uint64_t x) {
    constexpr uint32_t kPiece = (1 << 24) - 1;
    const uint64_t low = __reduce_add_sync(~0U, static_cast<uint32_t>(x) & kPiece) +
                         (uint64_t{__reduce_add_sync(~0U, static_cast<uint32_t>(x >> 24) & kPiece)} << 24);
    return low + (Uint128{__reduce_add_sync(~0U, static_cast<uint32_t>(x >> 48))} << 48);
  }

  __device__ __noinline__ static uint4 totalOfBlock(PackedFormat format, uint4 sum) {
    const hear::Hash hash = hashOf(format);
#pragma unroll 1
    for (unsigned step = warpsInBlock(format) / 2; step != 0; step /= 2) {
      const auto theirs = [&](uint32_t word) { return __shfl_xor_sync(~0U, word, step); };
      const uint4 other = {theirs(sum.x), theirs(sum.y), theirs(sum.z), theirs(sum.w)};
      sum = hash == hear::Hash::kCarryless ? sum ^ other
            : hash == hear::Hash::kWide    ? split(widen(sum) + widen(other))
                                           : fromHalves(lowHalf(sum) + lowHalf(other), highHalf(sum) + highHalf(other));
    }
    return sum;
  }

  uint4 key_[kKeyVectors];
  uint4 sums_[2][kWarpThreads], expected_[2][kWarpThreads];
};

}  // namespace hushring::device
