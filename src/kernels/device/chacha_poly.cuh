// A group's ChaCha20-Poly1305 jobs (RFC 8439, section 2.8): sealing and opening segments, and wiping.
#pragma once

#include "kernels/device/chacha.cuh"
#include "kernels/device/poly1305.cuh"
#include "kernels/device/segment_job.cuh"
#include "kernels/device/thread_tile.cuh"

namespace hushring::device {

// Lies in a group's shared memory. Every method is for the whole group, unless noted.
//
// Poly1305's key is new for each segment, so its powers cannot be cached as GHASH's are. One warp, the *key warp*,
// makes them while the others make keystream, and later finishes the tag.
class GroupChaChaPoly {
 public:
  __device__ void run(const Job& job, const WorkerMemory& memory) {
    // The cache holds a plain copy of the key, which spares later jobs a round trip over PCIe.
    uint4* const cached = vectors(&memory.keys[job.key]);
    Group::forEachVector<KeyMaterial>([&](unsigned i) {
      const uint4 part = loadRelaxed((job.keyIsCached ? cached : vectors(&memory.keyMaterial[job.key])) + i);
      if (!job.keyIsCached) storeRelaxed(cached + i, part);
      vectors(&key_)[i] = part;
    });
    Group::sync();
#pragma unroll 1
    for (unsigned i = 0; i * unsigned{kSegmentBytes} < job.bytes; ++i) runSegment({job, memory, i});
  }

  // Clears keys and keystream from shared memory. Synchronise the group after run() first.
  __device__ void wipe() {
    Group::forEachVector<GroupChaChaPoly>([&](unsigned i) { vectors(this)[i] = {}; });
  }

 private:
  static constexpr unsigned kQuarters = 4;  // of a ChaCha block, 16 bytes each

  template <unsigned kCount>
  struct Residues {
    uint32_t limbs[Residue::kLimbs][kCount];  // so that lanes with different entries use different banks

    __device__ Residue operator[](unsigned entry) const {
      return Residue::from([&](unsigned i) { return limbs[i][entry]; });
    }
    __device__ void set(unsigned entry, const Residue& value) {
#pragma unroll
      for (unsigned i = 0; i < Residue::kLimbs; ++i) limbs[i][entry] = value.limbs[i];
    }
  };

  // As in GroupGcm, the ciphertext that is hashed is the one that is decrypted, since it never leaves the registers.
  __device__ void runSegment(const SegmentJob& segment) {
    const bool seals = segment.job.kind == Job::kSealChaCha;
    const unsigned bytes = segment.bytes(), warp = Group::thread() / kWarpThreads;
    ThreadTile text(seals ? segment.plain() : segment.text(), bytes);
    // The two groups' key warps run on different schedulers.
    const bool isKeyWarp = warp == Group::index(), ownsTag = isKeyWarp && Group::lane() == 0;
    uint4 tag = ownsTag && !seals ? loadRelaxed(segment.tag()) : uint4{};

    const uint3 nonce = segment.nonce(key_.iv);
    if (isKeyWarp) makeOneTimeKey(ChaChaState(vectors(&key_), {0, nonce.x, nonce.y, nonce.z}));
    uint4 pads[kRows] = {};
#pragma unroll
    for (unsigned row = 0; row < kRows; row += kQuarters) {
      if (row * kRowBytes + warp * kWarpThreads * kAesBytes < bytes) makeKeystream(nonce, warp, row, pads + row);
    }
    if (seals) {
      text.add(pads);
      text.storeAndPad(segment.text());
    }

    Group::sync();
    const Residue sum = sumOverWarp(hash(text, bytes));
    if (Group::lane() == 0) sums_.set(warp, sum);
    if (!seals) text.add(pads);
    Group::sync();
    if (isKeyWarp) {
      const Residue part = Group::lane() < kGroupWarps ? sums_[Group::lane()] : Residue{};
      tag = tag ^ sumOverWarp(part.shortened()).shortened().tag(pad_);
      if (ownsTag && seals) storeRelaxed(segment.tag(), tag);
      if (ownsTag) genuine_ = (tag.x | tag.y | tag.z | tag.w) == 0;
      __syncwarp();  // every lane has read pad_ before the next segment's is written
    }
    if (seals) return;
    Group::sync();
    if (genuine_) {
      text.publish(segment.plain());
    } else if (ownsTag) {
      segment.reportForgery();
    }
  }

  // For a whole warp. Its part of four rows is 32 ChaCha blocks. Each lane makes one, and gets a quarter of four
  // others.
  __device__ void makeKeystream(uint3 nonce, unsigned warp, unsigned firstRow, uint4* pads) {
    constexpr unsigned kRowBlocks = kGroupThreads / kQuarters, kWarpBlocks = kWarpThreads / kQuarters;
    const unsigned lane = Group::thread() % kWarpThreads;
    const unsigned counter = 1 + (firstRow + lane / kWarpBlocks) * kRowBlocks + warp * kWarpBlocks + lane % kWarpBlocks;
    const ChaChaState block = ChaChaState(vectors(&key_), {counter, nonce.x, nonce.y, nonce.z}).block();
    auto& quarters = keystream_[warp];
#pragma unroll
    for (unsigned i = 0; i < kQuarters; ++i) quarters[i][lane] = block.rows[i];
    __syncwarp();
#pragma unroll
    for (unsigned i = 0; i < kQuarters; ++i) pads[i] = quarters[lane % kQuarters][i * kWarpBlocks + lane / kQuarters];
    __syncwarp();
  }

  // For the key warp.
  __device__ void makeOneTimeKey(const ChaChaState& first) {
    const unsigned lane = Group::thread() % kWarpThreads;
    const uint4 column = first.blockColumn();
    if (lane < 4) reinterpret_cast<uint32_t*>(&pad_)[lane] = column.y;
    const auto word = [&](unsigned i) { return __shfl_sync(~0U, column.x, i) & (i == 0 ? 0x0fffffff : 0x0ffffffc); };
    const Residue low = powersOf(Residue::of({word(0), word(1), word(2), word(3)}, 0), kWarpThreads);
    lowPowers_.set(lane, low);
    const Residue high = powersOf(fromLane(low, kWarpThreads - 1), kGroupWarps);
    if (lane < kGroupWarps) highPowers_.set(lane + 1, high);
    if (lane == 0) highPowers_.set(0, {{1}});
  }

  // For a whole warp whose lanes have the same base. Lane l gets its power 1 + (l mod count).
  __device__ static Residue powersOf(Residue power, unsigned count) {
#pragma unroll 1
    for (unsigned known = 1; known < count; known *= 2) {
      const Residue highest = fromLane(power, known - 1);
      if (Group::lane() & known) power = power * highest;
    }
    return power;
  }

  // Horner's rule in r^256 over this thread's blocks. The block of lengths follows the text, and goes to the thread
  // whose turn it is. Then each thread multiplies by the power of r that its last block still lacks.
  __device__ Residue hash(const ThreadTile& text, unsigned bytes) const {
    const Residue stride = highPowers_[kGroupWarps];
    Residue sum = text.has(0) ? Residue::of(text[0], 1) : Residue{};
#pragma unroll
    for (unsigned row = 1; row < kRows; ++row) {
      if (!text.has(row)) break;
      sum = sum * stride + Residue::of(text[row], 1);
    }
    const unsigned later = ((bytes + kAesBytes - 1) / kAesBytes - Group::thread()) % kGroupThreads;
    if (later == 0) sum = sum * stride + Residue::of({0, 0, bytes, 0}, 1);
    return sum * (lowPowers_[later % kWarpThreads] * highPowers_[later / kWarpThreads]);
  }

  __device__ static Residue fromLane(const Residue& value, unsigned lane) {
    return Residue::from([&](unsigned i) { return __shfl_sync(~0U, value.limbs[i], lane); });
  }
  // The terms must be short.
  __device__ static Residue sumOverWarp(const Residue& term) {
    return Residue::from([&](unsigned i) { return __reduce_add_sync(~0U, term.limbs[i]); });
  }

  // For each warp and quarter, the 32 blocks. Two spare entries keep the lanes that read together in different banks.
  uint4 keystream_[kGroupWarps][kQuarters][kWarpThreads + 2];
  KeyMaterial key_;
  uint4 pad_;                             // s, the second half of the one-time key
  Residues<kWarpThreads> lowPowers_;      // r^1 to r^32
  Residues<kGroupWarps + 1> highPowers_;  // r^0, r^32 and so on to r^256
  Residues<kGroupWarps> sums_;
  bool genuine_;
};

}  // namespace hushring::device
