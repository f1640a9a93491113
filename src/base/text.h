// Building and taking apart the strings of messages and settings.
#pragma once

#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"

namespace hushring {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // the host process's locale may group digits
  (text << ... << parts);
  return std::move(text).str();
}

std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);
// The trimmed parts between separators, empty ones left out.
std::vector<std::string_view> split(std::string_view text, char separator);
std::string hex(ConstBytes bytes);
// Replaces every byte but printable ASCII with '?', so that a terminal or a log cannot act on it.
std::string printable(std::string_view text);
// Replaces what may be a key, or enough of one to matter, with kHiddenKey. For quoting a value that was refused.
std::string withoutKeys(std::string_view text);
inline constexpr std::string_view kHiddenKey = "<hidden, as it looks like a key>";

// Decimal digits and nothing else.
std::optional<uint64_t> parseCount(std::string_view text);
// A count of bytes, or a decimal number and K, M, G or T (powers of 1024), which "B", "i" or "iB" may follow.
std::optional<uint64_t> parseSize(std::string_view text);

struct HostAndPort {
  std::string host;
  uint16_t port;
};
// "node7:29500", "10.0.0.7:29500" or "[fd00::7]:29500".
std::optional<HostAndPort> parseHostAndPort(std::string_view text);

}  // namespace hushring
