// Views of raw bytes, and the bounds-checked cursors through which all wire data passes. Integers are big-endian.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string_view>

namespace hushring {

using Bytes = std::span<uint8_t>;
using ConstBytes = std::span<const uint8_t>;

inline ConstBytes asBytes(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}
inline std::string_view asText(ConstBytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

template <std::unsigned_integral T>
constexpr T divideRoundingUp(T value, T divisor) {
  return value / divisor + (value % divisor != 0);
}

template <class Span>
class Cursor {
 public:
  explicit Cursor(Span bytes) : rest_(bytes) {}

  Span take(size_t count) {
    if (count > rest_.size()) throw std::out_of_range("a field runs past the end of its buffer");
    const Span taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }
  Span rest() const { return rest_; }

 private:
  Span rest_;
};

class Reader : public Cursor<ConstBytes> {
 public:
  using Cursor::Cursor;

  template <std::unsigned_integral T>
  T number() {
    uint64_t value = 0;
    for (const uint8_t byte : take(sizeof(T))) value = value << 8 | byte;
    return static_cast<T>(value);
  }
  void bytes(Bytes into) { std::memcpy(into.data(), take(into.size()).data(), into.size()); }
};

class Writer : public Cursor<Bytes> {
 public:
  using Cursor::Cursor;

  template <std::unsigned_integral T>
  Writer& number(T value) {
    const Bytes field = take(sizeof(T));
    for (size_t i = 0; i < sizeof(T); ++i) field[i] = static_cast<uint8_t>(value >> 8 * (sizeof(T) - 1 - i));
    return *this;
  }
  Writer& bytes(ConstBytes from) {
    if (!from.empty()) std::memcpy(take(from.size()).data(), from.data(), from.size());
    return *this;
  }
};

}  // namespace hushring
