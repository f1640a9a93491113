#include "engine/publish.h"

#include <algorithm>
#include <atomic>

namespace hushring {
namespace {

// Volatile, so that the compiler can neither reorder the stores nor turn the loop into a string instruction.
template <class Unit>
[[gnu::always_inline]] inline void storeUnits(uint8_t*& to, const uint8_t*& from, size_t count) {
#pragma GCC unroll 4
  for (; count > 0; --count, to += sizeof(Unit), from += sizeof(Unit)) {
    Unit unit;
    std::memcpy(&unit, from, sizeof unit);
#ifndef __x86_64__  // where stores are seen in order anyway
    if ((reinterpret_cast<uintptr_t>(to) + sizeof unit) % 128 == 0) std::atomic_thread_fence(std::memory_order_release);
#endif
    *reinterpret_cast<volatile Unit*>(to) = unit;
  }
}

template <class Vector>
[[gnu::always_inline]] inline void publishBy(uint8_t* to, const uint8_t* from, size_t bytes) {
  const uint8_t* const end = to + bytes;
  const auto beforeBoundary = [&](size_t size) {
    return std::min<size_t>(-reinterpret_cast<uintptr_t>(to) % size, end - to);
  };
  storeUnits<uint8_t>(to, from, beforeBoundary(8));
  storeUnits<uint64_t>(to, from, beforeBoundary(sizeof(Vector)) / 8);
  storeUnits<Vector>(to, from, (end - to) / sizeof(Vector));
  storeUnits<uint64_t>(to, from, (end - to) / 8);
  storeUnits<uint8_t>(to, from, end - to);
}

#ifdef __x86_64__

using Vector32 [[gnu::vector_size(32)]] = uint64_t;
using Vector64 [[gnu::vector_size(64)]] = uint64_t;

[[gnu::target("avx512f")]] void publishAvx512(uint8_t* to, ConstBytes from) {
  publishBy<Vector64>(to, from.data(), from.size());
}
[[gnu::target("avx2")]] void publishAvx2(uint8_t* to, ConstBytes from) {
  publishBy<Vector32>(to, from.data(), from.size());
}

#endif

}  // namespace

void publish(uint8_t* to, ConstBytes from) noexcept {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return publishAvx512(to, from);
  if (__builtin_cpu_supports("avx2")) return publishAvx2(to, from);
#endif
  publishBy<uint64_t>(to, from.data(), from.size());
}

}  // namespace hushring
