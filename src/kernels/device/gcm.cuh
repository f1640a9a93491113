// A group's AES-GCM jobs: expanding a key, sealing and opening segments, and wiping.
#pragma once

#include "kernels/device/field.cuh"
#include "kernels/device/keys.cuh"
#include "kernels/device/thread_tile.cuh"

namespace hushring::device {

// Lies in a group's shared memory. Every method is for the whole group.
template <class Ghash>
class GroupGcm {
 public:
  __device__ void run(Aes aes, const Job& job, const WorkerMemory& memory) {
    CachedKey& key = memory.keys[job.key];
    if (!job.keyIsCached) cacheKey(aes, memory.keyMaterial[job.key], key);
    const uint4 stride = loadRelaxed(&key.powers[0]);
    loadSchedule(schedule_, key);
    ghash_.setStride(unpack(stride));
    Group::sync();
#pragma unroll 1
    for (unsigned i = 0; i * unsigned{kSegmentBytes} < job.bytes; ++i) runSegment(aes, job, memory, i);
  }

  // Clears the key from shared memory, so that none stays there between jobs. Synchronise the group after run() first.
  __device__ void wipe() {
    Group::forEachVector<GroupGcm>([&](unsigned i) { vectors(this)[i] = {}; });
  }

 private:
  // Several groups may do this for one key at once, while others already read it. All write the same final values, so
  // none has to wait for another.
  __device__ void cacheKey(Aes aes, const KeyMaterial& material, CachedKey& key) {
    cacheSchedule(aes, material, schedule_, key);
    const Element h = timesX(fromBlock(Aes::Keystream(aes, schedule_.roundKeys, schedule_.rounds, {}).block(0)));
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

  // The loads are issued first, so that making the keystream hides their latency. When opening, the ciphertext that was
  // hashed is the one that is decrypted, since it never leaves the registers.
  __device__ void runSegment(Aes aes, const Job& job, const WorkerMemory& memory, unsigned segment) {
    const bool seals = job.kind == Job::kSeal;
    const unsigned rest = job.bytes - segment * unsigned{kSegmentBytes}, bytes = min(rest, unsigned{kSegmentBytes});
    // Worked out at each use, which spares four registers.
    const auto plain = [&] { return job.plain + segment * unsigned{kSegmentBytes}; };
    const auto stagingSlot = [&](size_t offset) {
      return memory.staging + job.stagingSlots[segment] * kStagingSlotBytes + offset;
    };

    ThreadTile text(seals ? plain() : stagingSlot(kSlotTextOffset), bytes);
    // The last thread's counters end in the byte 1, as the tag's does.
    const bool ownsTag = Group::thread() == kGroupThreads - 1;
    uint4 tag = ownsTag && !seals ? loadRelaxed(vectors(stagingSlot(kSlotTagOffset))) : uint4{};

    const uint32_t position = (job.position & (rest == bytes ? ~0U : ~kLastSegmentBit)) + segment;
    const unsigned counter = Group::thread() + 2;
    const Aes::Keystream keystream(
        aes, schedule_.roundKeys, schedule_.rounds,
        {schedule_.iv[0] ^ swapBytes(job.message >> 32), schedule_.iv[1] ^ swapBytes(job.message),
         schedule_.iv[2] ^ swapBytes(position), counter << 24});
    uint4 pads[kRows] = {};
    if (bytes > kRowBytes) {
      keystream.generate<kRows / 2>(counter >> 8, pads);
      if (text.has(kRows / 2)) keystream.generate<kRows / 2>((counter >> 8) + kRows / 2, pads + kRows / 2);
    } else if (text.has(0)) {
      pads[0] = keystream.block(counter >> 8);
    }
    if (ownsTag) tag = tag ^ keystream.block(0);

    if (seals) {
      text.add(pads);
      text.storeAndPad(stagingSlot(kSlotTextOffset));
    }
    const Element sum = hashRows(text);
    if (!seals) text.add(pads);  // the plaintext stays in registers, and this frees those of the pads
    tag = Group::xorAll(tag ^ toBlock(finishHash(sum, bytes, memory.keys[job.key])), sums_[segment % 2]);
    if (seals) {
      if (ownsTag) storeRelaxed(vectors(stagingSlot(kSlotTagOffset)), tag);
    } else if ((tag.x | tag.y | tag.z | tag.w) == 0) {
      text.publish(plain());
    } else if (ownsTag) {
      storeRelaxed(&memory.faults[job.ticket], kForgedFault);
    }
  }

  // Horner's rule in H^256 over this thread's blocks.
  __device__ Element hashRows(const ThreadTile& text) const {
    Element sum = text.has(0) ? fromBlock(text[0]) : Element{};
#pragma unroll
    for (unsigned row = 1; row < kRows; ++row) {
      if (!text.has(row)) break;
      sum = ghash_.timesStride(sum) ^ fromBlock(text[row]);
    }
    return sum;
  }

  // The length block follows the text, and goes to the thread whose turn it is. Then each thread multiplies by the
  // power of H that its last block still lacks.
  __device__ Element finishHash(Element sum, unsigned bytes, const CachedKey& key) const {
    const unsigned lengthThread = (bytes + kAesBytes - 1) / kAesBytes % kGroupThreads;
    const uint4 power = loadRelaxed(&key.powers[(Group::thread() - lengthThread - 1) % kGroupThreads]);
    const Element length = {8 * bytes, 0};
    if (Group::thread() == lengthThread) sum = ghash_.timesStride(sum) ^ length;
    return Ghash::multiply(sum, unpack(power));
  }

  Ghash ghash_;
  KeySchedule schedule_;
  uint4 sums_[2][kGroupWarps];
};

}  // namespace hushring::device
