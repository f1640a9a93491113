// Which of HEAR's schemes a reduction gets, and the sizes of what travels. See docs/reference/hear-schemes.md.
#pragma once

#include <optional>

#include "engine/reduce.h"

namespace hushring::hear {

inline constexpr unsigned kMaxContributors = 4096;
inline constexpr unsigned kMaxGamma = 2;
inline constexpr int kLeastExponent = -1074, kGreatestExponent = 1024;  // of a fixed point: float64's range
// Codewords per tag. A vector may be split at any multiple of this many elements.
inline constexpr unsigned kBlockCodewords = 1024;
inline constexpr unsigned kBlockTagBytes = 16;
// Elements per shared exponent.
inline constexpr unsigned kExponentGroup = 32;

enum class Scheme : uint8_t {
  kIntegerSum,
  kIntegerXor,
  kIntegerProduct,
  kFloatSum,    // by agreed exponents
  kFixedPoint,  // by the caller's exponent
  kHfpProduct,
  kHfpSumV1,
  kHfpSumV2,
};
const char* nameOf(Scheme scheme);

struct Options {
  // Integers ignore it.
  enum class Floats : uint8_t {
    kSharedExponents,  // one for 32 elements, and a non-finite input makes all 32 NaN
    kOwnExponents,     // one for each element, so that no element affects another
    kFixedPoint,       // every |x| is below 2^exponent
    kHfp,              // product, and sum v1
    kHfpV2,            // product, and sum v2
  };

  bool verify = true;
  Floats floats = Floats::kOwnExponents;
  int exponent = 0;
  unsigned gamma = 0;  // HFP's
  // For a reducer that only adds 32- and 64-bit integers. Format::codewords() is then a sum of uint32 or uint64.
  bool plainAdder = false;
};

// How two buffers become one with no key: by an Arithmetic of kind kCombine with this type and operation, on the
// host. It commutes exactly, and is associative unless isFloat(type).
struct Combination {
  DataType type;
  ReduceOp op;
};

// Three vectors travel, each combined over all contributors. The exponents go first, since masking needs the result.
// Only the codewords are masked: the exponents and the tags must travel under AES-GCM.
struct Format {
  Scheme scheme;
  DataType type;         // the caller's
  uint8_t elementBytes;  // what an element takes in codewords: 1 to 16
  uint8_t gamma;
  bool verified, averages, ownExponents;
  int16_t exponent;  // kFixedPoint's
  uint16_t contributors;

  Combination exponents() const;
  Combination codewords() const;
  Combination tags() const;

  // The bytes that `count` elements have in each, and so the offset of element `count` if that is a multiple of
  // kBlockCodewords. 0 for a vector that this format does without.
  constexpr uint64_t exponentBytes(uint64_t count) const {
    if (scheme != Scheme::kFloatSum) return 0;
    return (ownExponents ? count : (count + kExponentGroup - 1) / kExponentGroup) * codeBytes();
  }
  constexpr uint64_t codewordBytes(uint64_t count) const { return count * elementBytes; }
  constexpr uint64_t tagBytes(uint64_t count) const {
    return verified ? (count * (elementBytes == 16 ? 2 : 1) + kBlockCodewords - 1) / kBlockCodewords * kBlockTagBytes
                    : 0;
  }
  constexpr unsigned codeBytes() const { return type == DataType::kFloat64 ? 2 : 1; }
  // Whether elements must be encoded, rather than masked as they are.
  constexpr bool converts() const { return elementBytes != sizeOf(type) || isFloat(type); }

  bool operator==(const Format&) const = default;
};

struct Choice {
  std::optional<Format> format;
  const char* refusal = nullptr;  // with no format: why the reduction must take AES-GCM, as a clause
};

// Never picks a weaker scheme than the options ask for. `contributors` is how many masked vectors are combined, and is
// also an average's divisor. Throws kUsage for a gamma or an exponent out of range.
Choice choose(DataType type, ReduceOp op, unsigned contributors, const Options& options);

}  // namespace hushring::hear
