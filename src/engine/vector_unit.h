// What the host's loops over elements share: a copy for each vector unit, and the floating-point mode.
#pragma once

#include <cstring>

#include "engine/reduce.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace hushring {

// Sets the floating-point mode for a scope: round to nearest, keep subnormals, trap nothing. Writing the control
// register is slow, so it is skipped if the mode is already right.
class StandardFloatMode {
 public:
  StandardFloatMode() {
    if (differs()) write(kStandard);
  }
  ~StandardFloatMode() {
    if (differs()) write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kStandard = 0x1f80, kStatusFlags = 0x3f;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kStandard = 0, kStatusFlags = 0;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
#else
#error "Hushring runs on x86-64 and AArch64"
#endif

  bool differs() const { return (saved_ & ~kStatusFlags) != kStandard; }

  const uint64_t saved_ = read();
};

// Never inlined, so that no arithmetic can move across a change of mode.
template <class Body>
[[gnu::noinline, gnu::flatten]] void onBaseline(const Body& body) {
  body();
}

#ifdef __x86_64__
template <class Body>
[[gnu::target("avx2"), gnu::noinline, gnu::flatten]] void onAvx2(const Body& body) {
  body();
}
template <class Body>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl"), gnu::noinline, gnu::flatten]] void onAvx512(const Body& body) {
  body();
}
#endif

// Runs a copy of `body`, and of all that it calls, that was compiled for the unit.
template <class Body>
void onVectorUnit([[maybe_unused]] VectorUnit unit, const Body& body) {
#ifdef __x86_64__
  if (unit == VectorUnit::kAvx512) return onAvx512(body);
  if (unit == VectorUnit::kAvx2) return onAvx2(body);
#endif
  onBaseline(body);
}

// Element `index` of a buffer whose elements have 2, 4, 8 or 16 bytes, for loops that cannot be vectorised anyway.
inline unsigned __int128 loadItem(const uint8_t* buffer, size_t index, unsigned bytes) {
  const auto load = [&](auto item) {
    std::memcpy(&item, buffer + index * sizeof item, sizeof item);
    return item;
  };
  if (bytes == 2) return load(uint16_t{});
  if (bytes == 4) return load(uint32_t{});
  return bytes == 8 ? load(uint64_t{}) : load(__uint128_t{});
}

inline void storeItem(uint8_t* buffer, size_t index, unsigned bytes, unsigned __int128 value) {
  const auto store = [&](auto item) { std::memcpy(buffer + index * sizeof item, &item, sizeof item); };
  if (bytes == 2) return store(static_cast<uint16_t>(value));
  if (bytes == 4) return store(static_cast<uint32_t>(value));
  bytes == 8 ? store(static_cast<uint64_t>(value)) : store(value);
}

}  // namespace hushring
