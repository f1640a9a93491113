// Sequence numbers that never wrap.
#pragma once

#include <cstdint>

#include "base/error.h"

namespace hushring {

// Lasts over a century at a billion a second, and leaves room to double a number or add a window to it.
inline constexpr uint64_t kSerialLimit = uint64_t{1} << 62;

// Throws unless `next` may still be handed out. `what` is a plural, for the error.
inline void requireSerial(uint64_t next, const char* what) {
  if (next >= kSerialLimit) throw Error(Error::kInternal, "the numbers for ", what, " have run out");
}

inline uint64_t takeSerial(uint64_t& next, const char* what) {
  requireSerial(next, what);
  return next++;
}

}  // namespace hushring
