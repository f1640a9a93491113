// Reading a fuzzer's bytes as choices, writing seeds that read the same way, and the checks that all targets share.
#pragma once

#include <algorithm>

#include "base/error.h"
#include "security/fuzz/sandbox.h"
#include "security/fuzz/target.h"

namespace hushring::fuzz {

inline Buffer bufferOf(ConstBytes bytes) { return {bytes.begin(), bytes.end()}; }
inline void append(Buffer& to, ConstBytes bytes) { to.insert(to.end(), bytes.begin(), bytes.end()); }

// Past its end it is all zeros.
class Input {
 public:
  explicit Input(ConstBytes bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  ConstBytes rest() { return take(rest_.size()); }

  template <class Array>
  Array array() {
    Array bytes{};
    std::ranges::copy(take(bytes.size()), bytes.begin());
    return bytes;
  }
  template <class T>
  T number() {
    return Reader(array<std::array<uint8_t, sizeof(T)>>()).template number<T>();
  }
  uint8_t byte() { return number<uint8_t>(); }
  unsigned below(unsigned limit) { return byte() % limit; }
  bool flag() { return below(2); }
  Buffer text() { return bufferOf(take(number<uint16_t>())); }

  // XORs a text into the bytes, so that most inputs are close to what an honest peer sends.
  void bend(Bytes bytes) {
    const ConstBytes change = take(byte());
    for (size_t i = 0; i < std::min(change.size(), bytes.size()); ++i) bytes[i] ^= change[i];
  }

  // What the network may do to sealed bytes. Returns whether it changed them.
  bool damage(Buffer& bytes) {
    constexpr uint8_t kFlip = 0xF0, kCut = 0xF8;
    const uint8_t how = byte();
    if (how < kFlip || bytes.empty()) return false;
    const size_t at = number<uint32_t>() % bytes.size();
    bytes[at] ^= 1 << how % 8;
    if (how >= kCut) bytes.resize(at);
    return true;
  }

 private:
  ConstBytes take(size_t most) {
    const ConstBytes taken = rest_.first(std::min(most, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return taken;
  }

  ConstBytes rest_;
};

struct Seed : Buffer {
  Seed& bytes(std::initializer_list<unsigned> values) {
    for (const unsigned value : values) push_back(value);
    return *this;
  }
  Seed& raw(ConstBytes part) {
    append(*this, part);
    return *this;
  }
  Seed& raw(std::string_view part) { return raw(asBytes(part)); }
  template <class T>
  Seed& number(T value) {
    resize(size() + sizeof value);
    Writer(Bytes(*this).last(sizeof value)).number(value);
    return *this;
  }
  Seed& text(ConstBytes part) { return number<uint16_t>(part.size()).raw(part); }
  // Leaves this many bytes as they are, with room for a mutation to change each.
  Seed& unbent(uint8_t room) { return bytes({room}).raw(Buffer(room)); }
  Seed& undamaged() { return bytes({0}); }
};

inline void require(bool holds, const char* property) {
  if (!holds) fail(property);
}

inline void requireFitForLog(const char* message) {
  if (printable(message) != message) fail("a message holds nothing that a terminal would act on", message);
}

// The error with which the body ends, if it does. Any other exception ends the process.
inline std::optional<Error> refusalOf(const std::function<void()>& body) {
  try {
    body();
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() == Error::kInternal) fail("bad input is no internal error", error.what());
    requireFitForLog(error.what());
    return error;
  }
}

inline bool accepts(const std::function<void()>& body) { return !refusalOf(body); }

}  // namespace hushring::fuzz
