// The terms of a block's tag. Codeword j's key is bytes 8j to 8j + 7 of the hash key's keystream, little-endian.
#pragma once

#include "engine/hear/additive.h"

namespace hushring::hear {

inline constexpr unsigned kHashKeyBytes = 8 * kBlockCodewords;

enum class Hash : uint8_t {
  kNarrow,     // codewords of 16 or 32 bits: two sums modulo 2^64, each with a signed half of the key
  kWide,       // codewords of 64 bits: one sum modulo 2^128, with the signed key
  kCarryless,  // XOR: the same on each 64 bits of the block, without carries
};

HUSHRING_ELEMENTWISE Hash hashOf(const Format& format) {
  return format.scheme == Scheme::kIntegerXor ? Hash::kCarryless
         : format.elementBytes < 8            ? Hash::kNarrow
                                              : Hash::kWide;
}

HUSHRING_ELEMENTWISE uint64_t narrowTerm(int32_t key, int32_t codeword) { return int64_t{key} * codeword; }

HUSHRING_ELEMENTWISE Uint128 wideTerm(int64_t key, int64_t codeword) { return static_cast<__int128>(key) * codeword; }

}  // namespace hushring::hear
