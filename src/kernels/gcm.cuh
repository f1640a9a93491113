// A group's AES-GCM jobs: expanding a key, sealing and opening segments, and wiping.
#pragma once

#include "kernels/aes.cuh"
#include "kernels/field.cuh"
#include "kernels/share.cuh"

namespace hushring::device {

// Lies in a group's shared memory. Every method is for the whole group.
template <class Ghash>
class GroupGcm {
 public:
  using Cipher = Aes<Ghash::kAesTables>;

  __device__ void run(Cipher aes, const Job& job, const WorkerMemory& memory) {
    CachedKey& key = memory.keys[job.key];
    if (!job.keyIsCached) cacheKey(aes, memory.keyMaterial[job.key], key);
    const uint4 stride = loadRelaxed(&key.powers[0]);
    Group::forEachVector<KeySchedule>([&](unsigned i) { vectors(&schedule_)[i] = loadRelaxed(vectors(&key) + i); });
    ghash_.setStride(unpack(stride));
    Group::sync();
#pragma unroll 1
    for (unsigned i = 0; i * kSegmentBytes < job.bytes; ++i) runSegment(aes, job, memory, i);
  }

  // Once the group has synchronised after run. No key stays in shared memory between jobs.
  __device__ void wipe() {
    Group::forEachVector<GroupGcm>([&](unsigned i) { vectors(this)[i] = {}; });
  }

 private:
  using Keystream = typename Cipher::Keystream;

  // Several groups may do this for one key at once, while others already read it. All write the same final values, so
  // none has to wait for another.
  __device__ void cacheKey(Cipher aes, const KeyMaterial& material, CachedKey& key) {
    if (Group::leads()) {
      const uint4* from = vectors(&material);
      const uint4 low = loadRelaxed(from), high = loadRelaxed(from + 1), ivAndRounds = loadRelaxed(from + 2);
      schedule_ = {{low, high}, {ivAndRounds.x, ivAndRounds.y, ivAndRounds.z}, ivAndRounds.w};
      aes.expandKey(schedule_.roundKeys, schedule_.rounds);
    }
    Group::sync();
    Group::forEachVector<KeySchedule>([&](unsigned i) { storeRelaxed(vectors(&key) + i, vectors(&schedule_)[i]); });

    const Element h = timesX(fromBlock(Keystream(aes, schedule_.roundKeys, schedule_.rounds, {}).block(0)));
    const unsigned exponent = kGroupThreads - Group::thread();
    Element power = one();
#pragma unroll 1
    for (unsigned bit = kGroupThreads; bit != 0; bit /= 2) {
      power = Ghash::multiply(power, power);
      if (exponent & bit) power = Ghash::multiply(power, h);
    }
    storeRelaxed(&key.powers[Group::thread()], pack(power));
    Group::sync();
  }

  // The loads go out first and the keystream is made while they fly. When opening, the ciphertext that was hashed is
  // the one that is decrypted, since it never leaves the registers.
  __device__ void runSegment(Cipher aes, const Job& job, const WorkerMemory& memory, unsigned segment) {
    const bool seals = job.kind == Job::kSeal;
    const unsigned rest = job.bytes - segment * kSegmentBytes, bytes = min(rest, unsigned{kSegmentBytes});
    uint8_t* plain = job.plain + segment * kSegmentBytes;
    uint8_t* cell = memory.staging + job.cells[segment] * kCellBytes;

    Share text(seals ? plain : cell + kCellTextOffset, bytes);
    // The last thread's counters end in the byte 1, as the tag's does.
    const bool minds = Group::thread() == kGroupThreads - 1;
    uint4 tag = minds && !seals ? loadRelaxed(vectors(cell + kCellTagOffset)) : uint4{};

    const uint32_t position = (job.position & (rest == bytes ? ~0U : ~kLastSegmentBit)) + segment;
    const unsigned counter = Group::thread() + 2;
    const Keystream keystream(aes, schedule_.roundKeys, schedule_.rounds,
                              {schedule_.iv[0] ^ swapBytes(job.message >> 32), schedule_.iv[1] ^ swapBytes(job.message),
                               schedule_.iv[2] ^ swapBytes(position), counter << 24});
    uint4 pads[kRows] = {};
    if (bytes > kRowBytes) {
      keystream.template generate<kRows / 2>(counter >> 8, pads);
      if (text.has(kRows / 2)) keystream.template generate<kRows / 2>((counter >> 8) + kRows / 2, pads + kRows / 2);
    } else if (text.has(0)) {
      pads[0] = keystream.block(counter >> 8);
    }
    if (minds) tag = tag ^ keystream.block(0);

    if (seals) {
      text.add(pads);
      text.storeAndPad(cell + kCellTextOffset);
    }
    tag = Group::xorAll(tag ^ toBlock(hash(text, bytes, memory.keys[job.key])), sums_[segment % 2]);
    if (seals) {
      if (minds) storeRelaxed(vectors(cell + kCellTagOffset), tag);
    } else if ((tag.x | tag.y | tag.z | tag.w) == 0) {
      text.add(pads);
      text.publish(plain);
    } else if (minds) {
      storeRelaxed(&memory.forged[job.ticket], 1);
    }
  }

  // This thread's terms of the hash: Horner's rule in H^256, then the power that its last block still lacks. The
  // length block follows the text, and goes to the thread whose turn it is.
  __device__ Element hash(const Share& text, unsigned bytes, const CachedKey& key) const {
    const unsigned lengthThread = (bytes + kAesBytes - 1) / kAesBytes % kGroupThreads;
    const uint4 power = loadRelaxed(&key.powers[(Group::thread() - lengthThread - 1) % kGroupThreads]);
    Element sum = text.has(0) ? fromBlock(text[0]) : Element{};
#pragma unroll
    for (unsigned row = 1; row < kRows; ++row) {
      if (!text.has(row)) break;
      sum = ghash_.timesStride(sum) ^ fromBlock(text[row]);
    }
    if (Group::thread() == lengthThread) sum = ghash_.timesStride(sum) ^ Element { 8 * bytes, 0 };
    return Ghash::multiply(sum, unpack(power));
  }

  Ghash ghash_;
  KeySchedule schedule_;
  uint4 sums_[2][kGroupWarps];
};

__device__ inline void wipeKey(CachedKey& key) {
  Group::forEachVector<CachedKey>([&](unsigned i) { storeRelaxed(vectors(&key) + i, {}); });
}

}  // namespace hushring::device
