#include "engine/hear/pass.h"

#include <algorithm>

#include "base/error.h"

namespace hushring::hear {
namespace {

constexpr uint64_t kMaxElements = uint64_t{1} << 42;

void require(const uint8_t* buffer, size_t alignment, const char* name) {
  if (buffer && reinterpret_cast<uintptr_t>(buffer) % alignment == 0) return;
  throw Error(Error::kUsage, "HEAR needs a buffer of ", name, " that starts on a multiple of ", alignment, " bytes");
}

}  // namespace

void Pass::check(bool hasKeys) const {
  if (!hasKeys && kind != Kind::kFindExponents) throw Error(Error::kInternal, "masking and unmasking need keys");
  if (format.contributors == 0 || (kind == Kind::kMask && contributor >= format.contributors)) {
    throw Error(Error::kInternal, "there is no contributor ", contributor, " among ", format.contributors);
  }
  if (first % kBlockCodewords != 0 || first >= kMaxElements || count > kMaxElements - first) {
    throw Error(Error::kInternal, "HEAR cannot work on ", count, " elements from element ", first);
  }
  if (kind == Kind::kFindExponents && format.scheme != Scheme::kFloatSum) {
    throw Error(Error::kInternal, nameOf(format.scheme), " has no exponents to find");
  }
  if (count == 0) return;
  require(plain, sizeOf(format.type), "elements");
  if (format.scheme == Scheme::kFloatSum) require(exponents, format.codeBytes(), "exponents");
  if (kind == Kind::kFindExponents) return;
  require(codewords, format.elementBytes, "codewords");
  if (format.verified) require(tags, kBlockTagBytes, "tags");
}

Pass Pass::slice(size_t offset, size_t elements) const {
  const auto advanced = [](uint8_t* buffer, uint64_t bytes) { return buffer ? buffer + bytes : nullptr; };
  Pass piece = *this;
  piece.first += offset;
  piece.count = elements;
  piece.plain = advanced(plain, offset * sizeOf(format.type));
  piece.exponents = advanced(exponents, format.exponentBytes(offset));
  piece.codewords = advanced(codewords, format.codewordBytes(offset));
  piece.tags = advanced(tags, format.tagBytes(offset));
  return piece;
}

Pass Pass::part(unsigned index, unsigned parts) const {
  const size_t grain = kGrainBytes / format.elementBytes, grains = (count + grain - 1) / grain;
  const auto start = [&](unsigned i) { return std::min(grains * i / parts * grain, count); };
  return slice(start(index), start(index + 1) - start(index));
}

}  // namespace hushring::hear
