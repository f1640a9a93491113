// Loads and stores one thread's part of 1,024 consecutive vectors.
#pragma once

#include "kernels/device/group.cuh"

namespace hushring::device {

inline constexpr unsigned kBatchRows = 4, kBatchVectors = kBatchRows * kGroupThreads;
using Rows = uint4[kBatchRows];

// The first `bytes` of a vector, up to 16, and zeros after them. Rare, and so not inlined.
__device__ __noinline__ inline uint4 loadSlowly(const uint8_t* from, int bytes) {
  uint32_t words[4] = {};
  if ((reinterpret_cast<uintptr_t>(from) | bytes) % 4 == 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (4 * i < bytes) words[i] = loadRelaxed(reinterpret_cast<const uint32_t*>(from) + i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i < bytes) words[i / 4] |= uint32_t{loadRelaxed(from + i)} << 8 * (i % 4);
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

__device__ __noinline__ inline void storeSlowly(uint8_t* to, int bytes, uint4 v) {
#pragma unroll 1
  for (; bytes > 0; bytes -= 4, to += 4, v = {v.y, v.z, v.w, 0}) {
    if (bytes >= 4 && reinterpret_cast<uintptr_t>(to) % 4 == 0) {
      storeRelaxed(reinterpret_cast<uint32_t*>(to), v.x);
      continue;
    }
#pragma unroll 1
    for (int i = 0; i < min(bytes, 4); ++i) storeRelaxed(to + i, v.x >> 8 * i);
  }
}

// What is known about the bytes that a vector takes in a buffer: 16, at most 16, or at most 8.
enum class Width { kCodewords, kElements, kCodes };

// A vector is the elements of 16 bytes of codewords. In a buffer of narrower items it takes fewer bytes, and those are
// the low ones of a uint4. Thread t has vectors t, t + 256 and so on. A batch may stick out of the job at either end.
class Batch {
 public:
  static constexpr unsigned kAllRows = (1 << kBatchRows) - 1;

  // `start` counts vectors from the job's first, and a vector has 2^lgElements of the job's `count` elements.
  __device__ Batch(int start, unsigned lgElements, unsigned count)
      : first_(start + static_cast<int>(Group::thread())), lgElements_(lgElements), count_(count) {
    if (start >= 0 && (start + kBatchVectors) << lgElements <= count) return;
    present_ = whole_ = 0;
#pragma unroll
    for (unsigned row = 0; row < kBatchRows; ++row) {
      present_ |= (elements(row) > 0) << row;
      whole_ |= (elements(row) == 1 << lgElements) << row;
    }
  }

  __device__ bool isEmpty() const { return present_ == 0; }
  __device__ bool isWhole() const { return whole_ == kAllRows; }
  __device__ int elements(unsigned row) const {
    const int vector = first_ + static_cast<int>(row * kGroupThreads);
    return vector < 0 ? 0 : min(max(static_cast<int>(count_) - (vector << lgElements_), 0), 1 << lgElements_);
  }
  // Nothing more is stored from these rows.
  __device__ void keepOnly(unsigned rows) { present_ &= rows, whole_ &= rows; }

  // Reads each byte once. What is outside the job reads as zeros.
  template <Width kWidth>
  __device__ void load(Rows& rows, const uint8_t* buffer, unsigned itemBytes) const {
    const int width = kWidth == Width::kCodewords ? 16 : itemBytes << lgElements_;
    const uint8_t* from = buffer + first_ * width;
    const unsigned quick = quickRows(buffer, width);
    if (kWidth == Width::kCodewords && quick == kAllRows) {
      return forEach<uint4>(kAllRows, from, [&](unsigned row, auto* at) { rows[row] = loadRelaxed(at); });
    }
#pragma unroll
    for (unsigned row = 0; row < kBatchRows; ++row) rows[row] = {};
    if (kWidth != Width::kCodes && width == 16) {
      forEach<uint4>(quick, from, [&](unsigned row, auto* at) { rows[row] = loadRelaxed(at); });
    } else if (width == 8) {
      forEach<uint64_t>(quick, from, [&](unsigned row, auto* at) { rows[row] = fromHalves(loadRelaxed(at), 0); });
    } else {
      forEach<uint32_t>(quick, from, [&](unsigned row, auto* at) { rows[row].x = loadRelaxed(at); });
    }
    if (quick == present_) return;
#pragma unroll
    for (unsigned row = 0; row < kBatchRows; ++row) {
      if ((present_ ^ quick) >> row & 1)
        rows[row] = loadSlowly(from + row * kGroupThreads * width, elements(row) * itemBytes);
    }
  }

  template <Width kWidth>
  __device__ void store(const Rows& rows, uint8_t* buffer, unsigned itemBytes) const {
    const int width = kWidth == Width::kCodewords ? 16 : itemBytes << lgElements_;
    uint8_t* to = buffer + first_ * width;
    const unsigned quick = quickRows(buffer, width);
    if (kWidth == Width::kCodewords && quick == kAllRows) {
      return forEach<uint4>(kAllRows, to, [&](unsigned row, auto* at) { storeRelaxed(at, rows[row]); });
    }
    if (kWidth != Width::kCodes && width == 16) {
      forEach<uint4>(quick, to, [&](unsigned row, auto* at) { storeRelaxed(at, rows[row]); });
    } else if (width == 8) {
      forEach<uint64_t>(quick, to, [&](unsigned row, auto* at) { storeRelaxed(at, lowHalf(rows[row])); });
    } else {
      forEach<uint32_t>(quick, to, [&](unsigned row, auto* at) { storeRelaxed(at, rows[row].x); });
    }
    if (quick == present_) return;
#pragma unroll
    for (unsigned row = 0; row < kBatchRows; ++row) {
      if ((present_ ^ quick) >> row & 1)
        storeSlowly(to + row * kGroupThreads * width, elements(row) * itemBytes, rows[row]);
    }
  }

 private:
  // The rows that a single instruction can load or store.
  __device__ unsigned quickRows(const uint8_t* buffer, unsigned width) const {
    return width >= 4 && (reinterpret_cast<uintptr_t>(buffer) & (width - 1)) == 0 ? whole_ : 0;
  }

  template <class T, class Body>
  __device__ static void forEach(unsigned rows, const uint8_t* first, Body body) {
#pragma unroll
    for (unsigned row = 0; row < kBatchRows; ++row) {
      if (rows >> row & 1) body(row, reinterpret_cast<T*>(const_cast<uint8_t*>(first)) + row * kGroupThreads);
    }
  }

  int first_;
  unsigned lgElements_, count_;
  unsigned present_ = kAllRows, whole_ = kAllRows;  // a bit for each row
};

}  // namespace hushring::device
