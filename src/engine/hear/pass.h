// What a contributor does to its buffers in HEAR. Engines run these passes, with the same bits on host and device.
#pragma once

#include "engine/hear/format.h"

namespace hushring::hear {

// A pass over elements [first, first + count) of one operation's vector. The pointers are to that slice's own part of
// each buffer, aligned to its element (tags to 16 bytes), and null where the kind or the format has no use for one.
// `codewords` may equal `plain` if both have the same size. Nothing else overlaps, and nothing beyond the slice is
// touched.
struct Pass {
  enum class Kind : uint8_t {
    // plain -> exponents. Only for Scheme::kFloatSum, and needs no key.
    kFindExponents,
    // plain, combined exponents -> codewords, tags. Ends as kRefused if a value is beyond kFixedPoint's exponent or
    // HFP's range; the codewords are then still masked, but their total is meaningless.
    kMask,
    // combined codewords, exponents and tags -> plain. Reads each codeword once, and stores a block's elements only
    // after its tag has matched. Ends as kForged if one does not, and the keys must then never be used again.
    kUnmask,
  };

  // The fewest bytes of codewords that are worth a parallel part.
  static constexpr size_t kGrainBytes = 16 * kBlockCodewords;

  Kind kind = Kind::kMask;
  Format format{};
  uint16_t contributor = 0;  // kMask's: from 0 to format.contributors - 1
  // A key must never mask the same operation, contributor and element twice.
  uint64_t operation = 0;
  uint64_t first = 0;  // a multiple of kBlockCodewords, below 2^42
  size_t count = 0;
  uint8_t *plain = nullptr, *exponents = nullptr, *codewords = nullptr, *tags = nullptr;

  // Throws unless the rules above are kept, apart from those on overlap and reuse.
  void check(bool hasKeys = true) const;
  // Elements [offset, offset + elements) of this pass. `offset` is where a block of codewords starts.
  Pass slice(size_t offset, size_t elements) const;
  // One of `parts` nearly equal slices, which may run at the same time.
  Pass part(unsigned index, unsigned parts) const;
};

}  // namespace hushring::hear
