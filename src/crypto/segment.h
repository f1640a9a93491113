// Segments: the unit of authentication, and how one lies in staging memory. Kernels include this too.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hushring {

inline constexpr size_t kSegmentBytes = 32 << 10;
// The most segments in a chunk, which is the unit of pipelining.
inline constexpr size_t kMaxChunkSegments = 16;

// A staging slot holds one sealed segment. The tag comes right before the ciphertext, as on the wire, and the
// ciphertext starts on a 128-byte line, so that a warp's accesses over PCIe are whole lines.
inline constexpr size_t kSlotTagOffset = 112;
inline constexpr size_t kSlotTextOffset = 128;
inline constexpr size_t kStagingSlotBytes = kSlotTextOffset + kSegmentBytes;

// A segment's nonce is the key's IV XOR (message number, 64 bits; position, 32 bits), both big-endian. The position
// is the segment's index in its message, plus this bit on the last one.
inline constexpr uint32_t kLastSegmentBit = 1U << 31;

}  // namespace hushring
