#include "base/text.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace hushring {

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n\v\f";
  const size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpaces) + 1 - first);
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
  }
  return lower;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    if (const auto part = trim(text.substr(0, end)); !part.empty()) parts.push_back(part);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

std::string hex(ConstBytes bytes) {
  std::string text;
  for (const uint8_t byte : bytes) {
    text += "0123456789abcdef"[byte >> 4];
    text += "0123456789abcdef"[byte & 15];
  }
  return text;
}

std::string printable(std::string_view text) {
  std::string safe(text);
  std::ranges::replace_if(safe, [](char c) { return c < ' ' || c > '~'; }, '?');
  return safe;
}

// Hides runs of base64 digits that may be part of a key. Under 12 digits are shown, since even 12 leave 184 of a key's
// bits unknown. Longer runs are hidden if they mix cases, as random base64 does. A run of 24 lacks one case once in
// 140,000 keys, so beyond that any run without a slash is hidden, which covers hexadecimal too.
std::string withoutKeys(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  constexpr size_t kLongRun = 12, kVeryLongRun = 24;
  std::string shown;
  while (!text.empty()) {
    const std::string_view run = text.substr(0, std::max<size_t>(text.find_first_not_of(kDigits), 1));
    const auto has = [&](std::string_view any) { return run.find_first_of(any) != std::string_view::npos; };
    const bool mixed = has(kDigits.substr(0, 26)) && has(kDigits.substr(26, 26));
    shown += (run.size() >= kLongRun && mixed) || (run.size() > kVeryLongRun && !has("/")) ? kHiddenKey : run;
    text.remove_prefix(run.size());
  }
  return shown;
}

std::optional<uint64_t> parseCount(std::string_view text) {
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

std::optional<uint64_t> parseSize(std::string_view text) {
  const std::string_view number = text.substr(0, text.find_first_not_of("0123456789."));
  const std::string unit = lowercase(trim(text.substr(number.size())));
  if (unit.empty() || unit == "b") return parseCount(number);

  const size_t power = std::string_view("kmgt").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (power == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "i" || rest == "ib")) {
    return std::nullopt;
  }
  double bytes = 0;
  const auto [end, error] = std::from_chars(number.begin(), number.end(), bytes, std::chars_format::fixed);
  bytes = std::ldexp(bytes, static_cast<int>(10 * (power + 1)));
  if (error != std::errc() || end != number.end() || bytes >= 0x1p64) return std::nullopt;
  return static_cast<uint64_t>(bytes);
}

std::optional<HostAndPort> parseHostAndPort(std::string_view text) {
  text = trim(text);
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find_first_of(":[]/ ") != std::string_view::npos) {
    return std::nullopt;
  }
  const std::optional<uint64_t> port = parseCount(text.substr(colon + 1));
  if (host.empty() || !port || *port == 0 || *port > UINT16_MAX) return std::nullopt;
  return HostAndPort{std::string(host), static_cast<uint16_t>(*port)};
}

}  // namespace hushring
