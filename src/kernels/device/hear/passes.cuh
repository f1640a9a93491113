// A group's HEAR jobs: finding exponents, masking and unmasking.
#pragma once

#include "kernels/device/hear/tags.cuh"
#include "kernels/device/keys.cuh"

namespace hushring::device {

// The codes that a batch's groups of 32 elements share. A warp needs only a few bytes of them, and they may lie across
// PCIe, so they move through shared memory, a word for each thread. Every method is for the whole group.
class alignas(16) SharedCodes {
 public:
  // This thread's word of the job's codes.
  struct Word {
    __device__ Word(PackedFormat format, const Job& job, int start, unsigned lgElements) {
      const int size = format.codeBytes(), perBatch = (kBatchVectors / hear::kExponentGroup << lgElements) * size;
      const int offset =
          start * (size << lgElements) / static_cast<int>(hear::kExponentGroup) + 4 * static_cast<int>(Group::thread());
      const int all = (job.bytes + hear::kExponentGroup - 1) / hear::kExponentGroup * size;
      address = job.pass.exponents + offset;
      bytes = offset < 0 || 4 * Group::thread() >= perBatch ? 0 : min(all - offset, 4);
    }
    __device__ uint32_t load() const {
      if (bytes == 4 && reinterpret_cast<uintptr_t>(address) % 4 == 0)
        return loadRelaxed(reinterpret_cast<uint32_t*>(address));
      return bytes > 0 ? loadSlowly(address, bytes).x : 0;
    }

    uint8_t* address;
    int bytes;
  };

  __device__ void setWords(uint32_t word) {
    if (Group::thread() < kWords) words_[Group::thread()] = word;
    Group::sync();
  }
  __device__ uint32_t get(PackedFormat format, unsigned row, unsigned lgElements) const {
    const unsigned byte = indexOf(row, lgElements) * format.codeBytes();
    return words_[byte / 4] >> 8 * (byte % 4) & (format.codeBytes() == 1 ? 0xff : 0xffff);
  }

  // Keeps the largest code of each group's threads.
  __device__ void merge(PackedFormat format, unsigned row, unsigned lgElements, uint32_t code) {
    const unsigned threads = hear::kExponentGroup >> lgElements, i = indexOf(row, lgElements);
#pragma unroll 1
    for (unsigned step = threads / 2; step != 0; step /= 2) code = max(code, __shfl_xor_sync(~0U, code, step));
    const unsigned byte = Group::thread() & (threads - 1);
    if (byte < format.codeBytes()) reinterpret_cast<uint8_t*>(words_)[i * format.codeBytes() + byte] = code >> 8 * byte;
  }
  __device__ void store(Word word) const {
    Group::sync();
    if (word.bytes > 0) storeSlowly(word.address, word.bytes, {words_[Group::thread()]});
  }

 private:
  static constexpr unsigned kWords = kBatchVectors * 8 / hear::kExponentGroup / 4;  // for 16-bit floats

  __device__ static unsigned indexOf(unsigned row, unsigned lgElements) {
    return ((row * kGroupThreads + Group::thread()) << lgElements) / hear::kExponentGroup;
  }

  uint32_t words_[kWords];
};

// Lies in a group's shared memory. Every method is for the whole group.
template <class Ghash>
class GroupHear {
 public:
  __device__ void run(Aes aes, const Job& job, const WorkerMemory& memory) {
    const PackedFormat format = job.pass.format;
    if (job.kind == Job::kFindExponents) {
      findExponents(format, job);
    } else {
      loadKeys(aes, format, job, memory);
      if (job.kind == Job::kMask) {
        runBatches<true>(aes, format, job, memory,
                         [&](const Step& step, const Aes::Keystream& own) { mask(step, own); });
      } else if (format.converts() || format.verified() || format.unpack().averages) {
        runBatches<false>(aes, format, job, memory,
                          [&](const Step& step, const Aes::Keystream& own) { unmask(step, own); });
      } else {
        runBatches<false>(aes, format, job, memory,
                          [](const Step& step, const Aes::Keystream& own) { onlyUnmask(step, own); });
      }
    }
  }

  // Clears the keys from shared memory, so that none stays there between jobs. Synchronise the group after run() first.
  __device__ void wipe(PackedFormat format) {
    wipeShared(schedule_);
    if (format.verified()) wipeShared(tags_);
  }

 private:
  // A batch of a job. The job's fields are read afresh at each use, which spares registers.
  struct Step {
    __device__ PackedFormat format() const { return job.pass.format; }
    __device__ Batch batch() const { return {start, format().lgVectorElements(), job.bytes}; }
    __device__ uint32_t* fault() const { return &memory.faults[job.ticket]; }

    // The index of the batch's first vector within the whole operation.
    __device__ uint64_t index() const {
      return (uint64_t{job.position} * hear::kBlockCodewords >> format().lgVectorElements()) + start;
    }
    __device__ Aes::Keystream keystream(unsigned stream) const {
      return {aes,
              schedule.roundKeys,
              schedule.rounds,
              {swapBytes(job.message >> 32), swapBytes(job.message),
               swapBytes(stream << 16 | static_cast<uint32_t>(index() >> 32)), swapBytes(index() + Group::thread())}};
    }
    // In HFP's sum v1 all contributors use the same noise, stream 0, so their masks are not chained.
    __device__ bool chained() const { return format().scheme() != hear::Scheme::kHfpSumV1; }
    __device__ unsigned ownStream() const { return chained() ? job.pass.contributor : 0; }
    __device__ bool hasNext() const { return chained() && job.pass.contributor + 1U < format().contributors(); }
    __device__ Aes::Keystream next() const { return keystream(job.pass.contributor + 1); }

    Aes aes;
    const KeySchedule& schedule;
    const Job& job;
    const WorkerMemory& memory;
    int start;        // counts vectors from the job's first
    unsigned byte14;  // of the first row's counter
  };
  // Each row's per-element codes. With shared exponents, codes[0].x is this thread's word of the shared codes.
  struct Exponents {
    Rows codes;
  };

  template <class T>
  __device__ static void wipeShared(T& object) {
    Group::forEachVector<T>([&](unsigned i) { vectors(&object)[i] = {}; });
  }
  __device__ static unsigned parityOf(int start) { return static_cast<unsigned>(start) / kBatchVectors % 2; }

  // Here a vector is 16 bytes of the caller's elements.
  __device__ void findExponents(PackedFormat format, const Job& job) {
    const unsigned lgElements = 5 - __ffs(format.plainBytes());
#pragma unroll 1
    for (int start = 0; start << lgElements < job.bytes; start += kBatchVectors) {
      const Batch batch(start, lgElements, job.bytes);
      Rows rows;
      batch.load<Width::kElements>(rows, job.plain, format.plainBytes());
#pragma unroll
      for (uint4& row : rows) row = fromHalves(findCodes(format, row), 0);
      if (format.ownExponents()) {
        batch.store<Width::kCodes>(rows, job.pass.exponents, format.codeBytes());
        continue;
      }
      SharedCodes& codes = codes_[parityOf(start)];
#pragma unroll
      for (unsigned row = 0; row < kBatchRows; ++row) codes.merge(format, row, lgElements, rows[row].x);
      codes.store({format, job, start, lgElements});
    }
  }

  // The hash key's 8 KiB of keystream are cached in the `powers` of the two key slots, which only GCM needs.
  __device__ static uint4* hashKeyAt(const Job& job, const WorkerMemory& memory, unsigned vector) {
    static_assert(GroupTags<Ghash>::kKeyVectors == 2 * kGroupThreads);
    return &memory.keys[vector < kGroupThreads ? job.key : job.pass.hashKey].powers[vector % kGroupThreads];
  }

  __device__ void loadKeys(Aes aes, PackedFormat format, const Job& job, const WorkerMemory& memory) {
    if (!job.keyIsCached) cacheKeys(aes, job, memory);
    loadSchedule(schedule_, memory.keys[job.key]);
    if (format.verified()) tags_.loadKey(format, [&](unsigned vector) { return hashKeyAt(job, memory, vector); });
    Group::sync();
  }

  // As with a traffic key, several groups may do this at once.
  __device__ void cacheKeys(Aes aes, const Job& job, const WorkerMemory& memory) {
#pragma unroll 1
    for (unsigned turn = 0; turn < 2; ++turn) {
      const uint16_t slot = turn == 0 ? job.pass.hashKey : job.key;
      cacheSchedule(aes, memory.keyMaterial[slot], schedule_, memory.keys[slot]);
      if (turn == 0) {
        const Aes::Keystream keystream(aes, schedule_.roundKeys, schedule_.rounds, {0, 0, 0, Group::thread() << 24});
#pragma unroll 1
        for (unsigned row = 0; row < 2; ++row) {
          storeRelaxed(hashKeyAt(job, memory, row * kGroupThreads + Group::thread()), keystream.block(row));
        }
      }
      Group::sync();
    }
  }

  // Batches are aligned in the operation's whole vector. So a thread's counters differ only in byte 14 for 1 MiB on
  // end, and no block of codewords lies in two batches.
  template <bool kMasks, class Body>
  __device__ void runBatches(Aes aes, PackedFormat format, const Job& job, const WorkerMemory& memory, Body body) {
    const int end = (job.bytes + (1 << format.lgVectorElements()) - 1) >> format.lgVectorElements();
    Step step{aes, schedule_, job, memory};
    step.start = -static_cast<int>(step.index() % kBatchVectors);
#pragma unroll 1
    while (step.start < end) {
      const Aes::Keystream own = step.keystream(kMasks ? step.ownStream() : 0);
      step.byte14 = step.index() >> 8 & 0xff;
#pragma unroll 1
      do {
        body(step, own);
        step.start += kBatchVectors;
        step.byte14 += kBatchRows;
      } while (step.byte14 < 256 && step.start < end);
    }
  }

  // For the schemes whose masks multiply. They need so many registers that they take one row at a time.
  template <bool kMasks>
  __device__ static void multiplyRows(const Step& step, Rows& rows, const Aes::Keystream& own) {
#pragma unroll 1
    for (unsigned byte14 = step.byte14; byte14 < step.byte14 + kBatchRows; ++byte14) {
      const uint4 pad = own.block(byte14), next = kMasks && step.hasNext() ? step.next().block(byte14) : uint4{};
      const uint4 result = kMasks ? multiplyByMasks(step.format(), rows[0], pad, next, step.fault())
                                  : divideByMask(step.format(), rows[0], pad);
#pragma unroll
      for (unsigned row = 0; row < kBatchRows; ++row) rows[row] = row + 1 < kBatchRows ? rows[row + 1] : result;
    }
  }

  // Here and in unmask, all loads are issued first, so that making the keystream hides their latency.
  __device__ void mask(const Step& step, const Aes::Keystream& own) {
    const PackedFormat format = step.format();
    const Batch batch = step.batch();
    Rows rows;
    batch.load<Width::kElements>(rows, step.job.plain, format.plainBytes());
    if (hear::isAdditive(format.unpack())) {
      const Exponents exponents = loadExponents(step, batch);
      Rows masks = {};
      if (!batch.isEmpty()) own.generate<kBatchRows>(step.byte14, masks);
      if (format.converts()) {
        convertRows(step, rows, exponents,
                    [&](uint4 plain, uint64_t codes) { return encode(format, plain, codes, step.fault()); });
      }
      if (format.verified())
        tags_.write(format, rows, parityOf(step.start), tags_.tagOfLane(format, step.job, step.start));
      applyMasks<true>(format, rows, masks);
      if (step.hasNext() && !batch.isEmpty()) {
        step.next().template generate<kBatchRows>(step.byte14, masks);
        applyMasks<false>(format, rows, masks);
      }
    } else if (!batch.isEmpty()) {
      multiplyRows<true>(step, rows, own);
    }
    batch.store<Width::kCodewords>(rows, step.job.pass.codewords, format.elementBytes());
  }

  // The codewords that were hashed are the ones that are released, since they never leave the registers.
  __device__ void unmask(const Step& step, const Aes::Keystream& own) {
    const PackedFormat format = step.format();
    Batch batch = step.batch();
    Rows rows;
    batch.load<Width::kCodewords>(rows, step.job.pass.codewords, format.elementBytes());
    if (hear::isAdditive(format.unpack())) {
      const Exponents exponents = loadExponents(step, batch);
      const uint4* const tagAddress = format.verified() ? tags_.tagOfLane(format, step.job, step.start) : nullptr;
      const uint4 tag = tagAddress ? loadRelaxed(tagAddress) : uint4{};
      if (!batch.isEmpty()) {
        Rows masks;
        own.generate<kBatchRows>(step.byte14, masks);
        applyMasks<false>(format, rows, masks);
      }
      if (format.verified()) verify(step, batch, rows, tag);
      if (format.converts()) {
        convertRows(step, rows, exponents,
                    [&](uint4 codewords, uint64_t codes) { return decode(format, codewords, codes); });
      }
    } else if (!batch.isEmpty()) {
      multiplyRows<false>(step, rows, own);
    }
    if (hear::dividesAfterwards(format.unpack())) {
#pragma unroll
      for (uint4& row : rows) row = average(format, row);
    }
    batch.store<Width::kElements>(rows, step.job.plain, format.plainBytes());
  }

  // For unverified sums and XORs of integers, whose codewords are their elements.
  __device__ static void onlyUnmask(const Step& step, const Aes::Keystream& own) {
    const PackedFormat format = step.format();
    const Batch batch = step.batch();
    if (batch.isEmpty()) return;
    Rows rows, masks;
    batch.load<Width::kCodewords>(rows, step.job.pass.codewords, format.elementBytes());
    own.generate<kBatchRows, true>(step.byte14, masks);
    applyMasks<false>(format, rows, masks);
    batch.store<Width::kCodewords>(rows, step.job.plain, format.elementBytes());
  }

  // Takes the rows of forged blocks out of the batch.
  __device__ void verify(const Step& step, Batch& batch, Rows& rows, uint4 tag) {
    if (!batch.isWhole()) {
#pragma unroll
      for (unsigned row = 0; row < kBatchRows; ++row)
        rows[row] = firstBytes(rows[row], batch.elements(row) * step.format().elementBytes());
    }
    const unsigned genuine = tags_.check(step.format(), rows, parityOf(step.start), tag);
    if (genuine != Batch::kAllRows && Group::lane() == 0) storeRelaxed(step.fault(), kForgedFault);
    batch.keepOnly(genuine);
  }

  __device__ static Exponents loadExponents(const Step& step, const Batch& batch) {
    const PackedFormat format = step.format();
    Exponents exponents{};
    if (format.ownExponents()) {
      batch.load<Width::kCodes>(exponents.codes, step.job.pass.exponents, format.codeBytes());
    } else if (format.scheme() == hear::Scheme::kFloatSum) {
      exponents.codes[0].x = SharedCodes::Word(format, step.job, step.start, format.lgVectorElements()).load();
    }
    return exponents;
  }

  // Replaces each row with convert(row, its codes).
  template <class Convert>
  __device__ void convertRows(const Step& step, Rows& rows, const Exponents& exponents, Convert convert) {
    const PackedFormat format = step.format();
    SharedCodes& shared = codes_[parityOf(step.start)];
    const bool shares = format.scheme() == hear::Scheme::kFloatSum && !format.ownExponents();
    if (shares) shared.setWords(exponents.codes[0].x);
#pragma unroll
    for (unsigned row = 0; row < kBatchRows; ++row) {
      rows[row] = convert(rows[row], shares                  ? shared.get(format, row, format.lgVectorElements())
                                     : format.ownExponents() ? lowHalf(exponents.codes[row])
                                                             : step.job.pass.exponent);
    }
  }

  KeySchedule schedule_;
  SharedCodes codes_[2];
  GroupTags<Ghash> tags_;
};

}  // namespace hushring::device
