// Memory for keys: wiped after use, and left out of core dumps.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <new>

#include "base/bytes.h"

namespace hushring {

inline void wipe(void* memory, size_t bytes) noexcept { explicit_bzero(memory, bytes); }

// For memory that another library has allocated. It permanently excludes every page that the range touches.
void leaveOutOfCoreDumps(const void* memory, size_t bytes) noexcept;

// Up to 64 KiB of zeros, aligned to their size or to a page. Freeing wipes them.
[[nodiscard]] void* allocateSecret(size_t bytes);
void freeSecret(void* memory, size_t bytes) noexcept;

// The base of a class whose objects hold expanded keys, and are made with `new`.
struct InSecretMemory {
  // NOLINTBEGIN(misc-new-delete-overloads): an unsized delete would be chosen in place of the sized one
  static void* operator new(size_t bytes) { return allocateSecret(bytes); }
  static void operator delete(void* memory, size_t bytes) noexcept { freeSecret(memory, bytes); }
  // NOLINTEND(misc-new-delete-overloads)
};

// A byte array whose contents live in secret memory, wherever the object is. Assignment copies in place.
template <size_t kBytes>
class SecretBytes {
 public:
  SecretBytes() : bytes_(static_cast<uint8_t*>(allocateSecret(kBytes))) {}
  SecretBytes(const SecretBytes& other) : SecretBytes() { *this = other; }
  SecretBytes& operator=(const SecretBytes& other) noexcept {
    // Copy byte by byte, since a vector register could retain the key and later be spilled to a stack.
    if (this != &other) std::copy_n(static_cast<const volatile uint8_t*>(other.bytes_), kBytes, bytes_);
    return *this;
  }
  ~SecretBytes() { freeSecret(bytes_, kBytes); }

  void fill(uint8_t value) noexcept { std::memset(bytes_, value, kBytes); }

  static constexpr size_t size() { return kBytes; }
  uint8_t* data() { return bytes_; }
  const uint8_t* data() const { return bytes_; }
  uint8_t* begin() { return bytes_; }
  const uint8_t* begin() const { return bytes_; }
  uint8_t* end() { return bytes_ + kBytes; }
  const uint8_t* end() const { return bytes_ + kBytes; }
  uint8_t& operator[](size_t i) { return bytes_[i]; }
  const uint8_t& operator[](size_t i) const { return bytes_[i]; }

 private:
  uint8_t* const bytes_;
};

using Secret = SecretBytes<32>;

// Takes a time that depends on the length alone.
[[nodiscard]] bool equalInConstantTime(ConstBytes a, ConstBytes b) noexcept;

void fillRandom(Bytes bytes);

}  // namespace hushring
