// A group's arithmetic jobs: copying, combining and averaging buffers, with the host's bits.
#pragma once

#include "engine/elementwise.h"
#include "kernels/device/group.cuh"

namespace hushring::device {

// Every method is for the whole group. It reads and writes no byte outside the buffers.
class GroupArithmetic {
 public:
  __device__ explicit GroupArithmetic(const Job& job) : job_(job) {}

  // The middle of the result is stored in aligned vectors, and the ends an element at a time.
  __device__ void run() const {
    if (elementwise::resizes(job_.operands.formula)) return resizeHalves(job_);
    const unsigned to = lowBits(job_.plain);
    // An operand that is skewed against the result is read by whole words, which must not stick out of it.
    const bool skewed = ((to ^ lowBits(job_.operands.left)) | (to ^ lowBits(job_.operands.right))) % 4 != 0;
    const unsigned margin = skewed ? 3 : 0;
    const unsigned first = min(job_.bytes, margin + -(to + margin) % kVectorBytes);
    const unsigned end = first + (max(job_.bytes - first, margin) - margin) / kVectorBytes * kVectorBytes;
#pragma unroll 1
    for (unsigned at = first + Group::thread() * kVectorBytes; at < end; at += kBatch * kStride) runBatch(at, end);

    const unsigned size = job_.operands.formula.elementBytes;
    const unsigned index = Group::thread() * size, at = index < first ? index : index - first + end;
    if (at < job_.bytes) runElement(at, size);
  }

  // Not unrolled, so that each operation is there once, for 8 bytes.
  __device__ __forceinline__ static uint4 applyInline(Formula formula, uint4 left, uint4 right) {
    elementwise::visit<uint64_t>(formula, [&](auto function) {
#pragma unroll 1
      for (unsigned half = 0; half < 2; ++half) {
        left = fromHalves(highHalf(left), applyToHalf(function, lowHalf(left), lowHalf(right)));
        right = fromHalves(highHalf(right), 0);
      }
    });
    return left;
  }

 private:
  __device__ __noinline__ static uint4 apply(Formula formula, uint4 left, uint4 right) {
    return applyInline(formula, left, right);
  }

  static constexpr unsigned kVectorBytes = sizeof(uint4), kStride = kGroupThreads * kVectorBytes;
  static constexpr unsigned kBatch = 4;  // vectors of each operand that a thread has in flight

  __device__ static unsigned lowBits(const void* address) { return reinterpret_cast<uintptr_t>(address); }
  __device__ Arithmetic::Kind kind() const { return job_.operands.formula.kind; }

  // An element at a time, since the two buffers need not be aligned alike.
  __device__ __noinline__ static void resizeHalves(const Job& job) {
    const unsigned count = job.bytes / sizeof(uint32_t);
    const bool widens = job.operands.formula.kind == Arithmetic::Kind::kWiden;
#pragma unroll 1
    for (unsigned first = Group::thread(); first < count; first += kBatch * kGroupThreads) {
      uint32_t values[kBatch] = {};
#pragma unroll
      for (unsigned i = 0, at = first; i < kBatch; ++i, at += kGroupThreads) {
        if (at >= count) continue;
        values[i] = widens ? loadRelaxed(reinterpret_cast<const uint16_t*>(job.operands.left) + at)
                           : loadRelaxed(reinterpret_cast<const uint32_t*>(job.operands.left) + at);
      }
#pragma unroll
      for (unsigned i = 0, at = first; i < kBatch; ++i, at += kGroupThreads) {
        if (at >= count) continue;
        widens ? storeRelaxed(reinterpret_cast<uint32_t*>(job.plain) + at, elementwise::widenHalf(values[i]))
               : storeRelaxed(reinterpret_cast<uint16_t*>(job.plain) + at,
                              elementwise::averageHalves(values[i], job.operands.formula.divisor));
      }
    }
  }

  __device__ void runBatch(unsigned at, unsigned end) const {
    uint4 left[kBatch] = {}, right[kBatch] = {};
    load(left, job_.operands.left + at, end - at);
    if (kind() == Arithmetic::Kind::kCombine) load(right, job_.operands.right + at, end - at);
#pragma unroll
    for (unsigned i = 0; i < kBatch; ++i) {
      if (at + i * kStride < end) storeRelaxed(vectors(job_.plain + at + i * kStride), result(left[i], right[i]));
    }
  }

  __device__ static void load(uint4 (&batch)[kBatch], const uint8_t* from, unsigned remaining) {
    if (lowBits(from) % kVectorBytes == 0) {
#pragma unroll
      for (unsigned i = 0; i < kBatch; ++i) {
        if (i * kStride < remaining) batch[i] = loadRelaxed(vectors(from + i * kStride));
      }
      return;
    }
    const unsigned skew = lowBits(from) % 4;
    uint32_t words[kBatch][5] = {};
#pragma unroll
    for (unsigned i = 0; i < kBatch; ++i) {
      const auto* aligned = reinterpret_cast<const uint32_t*>(from - skew + i * kStride);
#pragma unroll
      for (unsigned j = 0; j < 5; ++j) {
        if (i * kStride < remaining && (j < 4 || skew != 0)) words[i][j] = loadRelaxed(aligned + j);
      }
    }
#pragma unroll
    for (unsigned i = 0; i < kBatch; ++i) {
      const auto word = [&](unsigned j) { return __funnelshift_r(words[i][j], words[i][j + 1], 8 * skew); };
      batch[i] = {word(0), word(1), word(2), word(3)};
    }
  }

  __device__ void runElement(unsigned at, unsigned size) const {
    uint64_t left = 0, right = 0;
#pragma unroll
    for (unsigned i = 0; i < sizeof left; ++i) {
      if (i >= size) continue;
      left |= uint64_t{loadRelaxed(job_.operands.left + at + i)} << 8 * i;
      right |= uint64_t{loadRelaxed(job_.operands.right + at + i)} << 8 * i;
    }
    const uint64_t element = lowHalf(result(fromHalves(left, 0), fromHalves(right, 0)));
#pragma unroll 1
    for (unsigned i = 0; i < size; ++i) storeRelaxed(job_.plain + at + i, element >> 8 * i);
  }

  __device__ uint4 result(uint4 left, uint4 right) const {
    return kind() == Arithmetic::Kind::kCopy ? left : apply(job_.operands.formula, left, right);
  }

  template <class Function>
  __device__ static uint64_t applyToHalf(Function function, uint64_t left, uint64_t right) {
    uint64_t half = 0;
#pragma unroll
    for (unsigned bit = 0; bit < 64; bit += 8 * sizeof(typename Function::Bits)) {
      half |= uint64_t{function(left >> bit, right >> bit)} << bit;
    }
    return half;
  }

  const Job& job_;
};

}  // namespace hushring::device
