// A set that needs no lock and no heap, so that any thread of any program may use it, in a forked child too.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

namespace hushring::guard {

// It keeps 64-bit hashes, and takes no more once it is full.
template <size_t kSlots>
class Seen {
 public:
  // True if the text is new.
  bool add(std::string_view text) {
    const uint64_t hash = hashOf(text);
    for (size_t i = 0; i < kSlots; ++i) {
      uint64_t found = 0;
      if (slots_[(hash + i) % kSlots].compare_exchange_strong(found, hash)) return true;
      if (found == hash) break;
    }
    return false;
  }

  bool has(std::string_view text) const {
    const uint64_t hash = hashOf(text);
    for (size_t i = 0; i < kSlots; ++i) {
      if (const uint64_t found = slots_[(hash + i) % kSlots]; found == hash || found == 0) return found == hash;
    }
    return false;
  }

 private:
  // FNV-1a, since std::hash needs libstdc++. Zero marks a free slot.
  static uint64_t hashOf(std::string_view text) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const char c : text) hash = (hash ^ static_cast<uint8_t>(c)) * 0x100000001b3;
    return hash | uint64_t{1} << 63;
  }

  std::array<std::atomic<uint64_t>, kSlots> slots_{};
};

}  // namespace hushring::guard
