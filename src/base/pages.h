// Memory in whole pages. A NIC is given access by the page, so what is registered must share none with anything else.
#pragma once

#include <memory>

#include "base/bytes.h"

namespace hushring {

size_t pageBytes();
inline size_t roundUpToPages(size_t bytes) { return divideRoundingUp(bytes, pageBytes()) * pageBytes(); }

struct Unmap {
  size_t bytes = 0;
  void operator()(uint8_t* memory) const noexcept;
};
using Pages = std::unique_ptr<uint8_t, Unmap>;

// Zeroed, and left out of forked children and core dumps. `purpose` is for the error.
Pages mapPages(size_t bytes, std::string_view purpose);
inline Bytes bytesOf(const Pages& pages) { return {pages.get(), pages.get_deleter().bytes}; }

}  // namespace hushring
