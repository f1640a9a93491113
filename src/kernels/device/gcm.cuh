// A group's AES-GCM jobs: expanding a key, sealing and opening segments, and wiping.
#pragma once

#include "kernels/device/field.cuh"
#include "kernels/device/keys.cuh"
#include "kernels/device/segment_job.cuh"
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
    for (unsigned i = 0; i * unsigned{kSegmentBytes} < job.bytes; ++i) runSegment(aes, {job, memory, i});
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
  __device__ void runSegment(Aes aes, const SegmentJob& segment) {
    const bool seals = segment.job.kind == Job::kSeal;
    const unsigned bytes = segment.bytes();
    ThreadTile text(seals ? segment.plain() : segment.text(), bytes);
    // The last thread's counters end in the byte 1, as the tag's does.
    const bool ownsTag = Group::thread() == kGroupThreads - 1;
    const uint4 claimed = ownsTag && !seals ? loadRelaxed(segment.tag()) : uint4{};

    const uint3 nonce = segment.nonce(schedule_.iv);
    const unsigned counter = Group::thread() + 2;
    const Aes::Keystream keystream(aes, schedule_.roundKeys, schedule_.rounds,
                                   {nonce.x, nonce.y, nonce.z, counter << 24});
    uint4 pads[kRows] = {};
    if (bytes > kRowBytes) {
      keystream.generate<kRows / 2>(counter >> 8, pads);
      if (text.has(kRows / 2)) keystream.generate<kRows / 2>((counter >> 8) + kRows / 2, pads + kRows / 2);
    } else if (text.has(0)) {
      pads[0] = keystream.block(counter >> 8);
    }
    if (ownsTag) tagTerm_ = claimed ^ keystream.block(0);

    if (seals) {
      text.add(pads);
      text.storeAndPad(segment.text());
    }
    const Element sum = hashAndAdd(text, pads);
    const CachedKey& key = segment.memory.keys[segment.job.key];
    uint4 tag = toBlock(finishHash(sum, bytes, key));
    if (ownsTag) tag = tag ^ tagTerm_;
    tag = Group::xorAll(tag, sums_[segment.index % 2]);
    if (seals) {
      if (ownsTag) storeRelaxed(segment.tag(), tag);
    } else if ((tag.x | tag.y | tag.z | tag.w) == 0) {
      text.publish(segment.plain());
    } else if (ownsTag) {
      segment.reportForgery();
    }
  }

  // Horner's rule in H^256 over this thread's blocks. Each then gets its pad, which decrypts it when opening, and frees
  // the pad's registers for the next product.
  __device__ Element hashAndAdd(ThreadTile& text, const uint4 (&pads)[kRows]) const {
    const unsigned thread = Group::thread();
    Element sum = text.has(0) ? fromBlock(text[0]) : Element{};
    text.add(0, pads[0]);
#pragma unroll
    for (unsigned row = 1; row < kRows; ++row) {
      if (!text.has(row)) break;
      sum = ghash_.timesStride(sum, thread) ^ fromBlock(text[row]);
      text.add(row, pads[row]);
    }
    return sum;
  }

  // The length block follows the text, and goes to the thread whose turn it is. Then each thread multiplies by the
  // power of H that its last block still lacks.
  __device__ Element finishHash(Element sum, unsigned bytes, const CachedKey& key) const {
    const unsigned lengthThread = (bytes + kAesBytes - 1) / kAesBytes % kGroupThreads;
    const uint4 power = loadRelaxed(&key.powers[(Group::thread() - lengthThread - 1) % kGroupThreads]);
    const Element length = {8 * bytes, 0};
    if (Group::thread() == lengthThread) sum = ghash_.timesStride(sum, lengthThread) ^ length;
    return Ghash::multiply(sum, unpack(power));
  }

  Ghash ghash_;
  KeySchedule schedule_;
  uint4 tagTerm_;  // what the tag adds to the hash. One thread keeps it here, since hashing needs every register
  uint4 sums_[2][kGroupWarps];
};

}  // namespace hushring::device
