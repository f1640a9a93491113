// Fixed-point numbers modulo 2^64, and their products. A secret is the sum of two shares, one at each party.
#pragma once

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdint>

using Share = uint64_t;

constexpr int kFractionBits = 16;

inline Share encode(double value) { return std::llround(std::ldexp(value, kFractionBits)); }
inline double decode(Share value) { return std::ldexp(static_cast<int64_t>(value), -kFractionBits); }

// Divides a secret by 2^bits with no message, as in "SecureML: A System for Scalable Privacy-Preserving Machine
// Learning". The last bit may be off, and with probability |secret| / 2^64 all of them.
__host__ __device__ inline Share truncate(Share share, int bits, int party) {
  return party == 0 ? static_cast<int64_t>(share) >> bits : -static_cast<Share>(static_cast<int64_t>(-share) >> bits);
}

// What is to be multiplied. The result is rows x columns, and all matrices are row-major.
struct Product {
  enum Kind { kMatrix, kLeftTransposed, kRightTransposed, kElementwise } kind;
  int rows, inner, columns;

  __host__ __device__ int size() const { return rows * columns; }
  __host__ __device__ int leftSize() const { return kind == kElementwise ? size() : rows * inner; }
  __host__ __device__ int rightSize() const { return kind == kElementwise ? size() : inner * columns; }

  __host__ __device__ Share entry(const Share* left, const Share* right, int index) const {
    if (kind == kElementwise) return left[index] * right[index];
    const int row = index / columns, column = index % columns;
    Share sum = 0;
    for (int k = 0; k < inner; ++k) {
      sum += left[kind == kLeftTransposed ? k * rows + row : row * inner + k] *
             right[kind == kRightTransposed ? column * inner + k : k * columns + column];
    }
    return sum;
  }
};
