// Secret bytes that wipe themselves.
#pragma once

#include <array>
#include <cstring>

#include "base/bytes.h"

namespace hushring {

inline void wipe(void* memory, size_t bytes) noexcept { explicit_bzero(memory, bytes); }

template <size_t kBytes>
struct SecretBytes : std::array<uint8_t, kBytes> {
  SecretBytes() : std::array<uint8_t, kBytes>{} {}
  SecretBytes(const SecretBytes&) = default;
  SecretBytes& operator=(const SecretBytes&) = default;
  ~SecretBytes() { wipe(this->data(), kBytes); }
};

using Secret = SecretBytes<32>;

// Takes a time that depends on the length alone.
[[nodiscard]] bool equalInConstantTime(ConstBytes a, ConstBytes b) noexcept;

void fillRandom(Bytes bytes);

}  // namespace hushring
