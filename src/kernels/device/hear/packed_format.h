// A hear::Format in one word, which fits a job and takes one register. The caller's exponent travels apart.
#pragma once

#include <cuda_runtime_api.h>

#include <bit>

#include "engine/hear/format.h"

namespace hushring {

class PackedFormat {
 public:
  PackedFormat() = default;
  explicit PackedFormat(const hear::Format& format)
      : bits_(put(kContributors, format.contributors) | put(kScheme, static_cast<unsigned>(format.scheme)) |
              put(kType, static_cast<unsigned>(format.type)) |
              put(kLgElementBytes, std::countr_zero(format.elementBytes)) |
              put(kLgPlainBytes, std::countr_zero(sizeOf(format.type))) | put(kGamma, format.gamma) |
              put(kVerified, format.verified) | put(kAverages, format.averages) |
              put(kOwnExponents, format.ownExponents) | put(kConverts, format.converts())) {}

  __host__ __device__ unsigned contributors() const { return get(kContributors, kScheme); }
  __host__ __device__ hear::Scheme scheme() const { return static_cast<hear::Scheme>(get(kScheme, kType)); }
  __host__ __device__ DataType type() const { return static_cast<DataType>(get(kType, kLgElementBytes)); }
  __host__ __device__ unsigned lgElementBytes() const { return get(kLgElementBytes, kLgPlainBytes); }
  __host__ __device__ unsigned elementBytes() const { return 1U << lgElementBytes(); }
  __host__ __device__ unsigned plainBytes() const { return 1U << get(kLgPlainBytes, kGamma); }
  __host__ __device__ unsigned codeBytes() const { return type() == DataType::kFloat64 ? 2 : 1; }
  // Of the elements in 16 bytes of codewords.
  __host__ __device__ unsigned lgVectorElements() const { return 4 - lgElementBytes(); }
  __host__ __device__ bool verified() const { return get(kVerified, kAverages); }
  __host__ __device__ bool ownExponents() const { return get(kOwnExponents, kConverts); }
  __host__ __device__ bool converts() const { return get(kConverts, kEnd); }

  __host__ __device__ hear::Format unpack() const {
    return {.scheme = scheme(),
            .type = type(),
            .elementBytes = static_cast<uint8_t>(elementBytes()),
            .gamma = static_cast<uint8_t>(get(kGamma, kVerified)),
            .verified = verified(),
            .averages = get(kAverages, kOwnExponents) != 0,
            .ownExponents = ownExponents(),
            .contributors = static_cast<uint16_t>(contributors())};
  }

 private:
  // Where each field starts.
  enum Field {
    kContributors = 0,
    kScheme = 13,
    kType = 16,
    kLgElementBytes = 20,
    kLgPlainBytes = 23,
    kGamma = 25,
    kVerified = 27,
    kAverages,
    kOwnExponents,
    kConverts,
    kEnd
  };
  static_assert(hear::kMaxContributors < 1 << kScheme);

  static uint32_t put(Field field, uint32_t value) { return value << field; }
  __host__ __device__ uint32_t get(Field field, Field next) const {
    return bits_ >> field & ((1U << (next - field)) - 1);
  }

  uint32_t bits_;
};

}  // namespace hushring
