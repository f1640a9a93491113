// An IPv4 or IPv6 address with a port.
#pragma once

#include <netinet/in.h>

#include <optional>
#include <string>

#include "base/bytes.h"

namespace hushring {

struct Address {
  bool ipv6 = false;
  std::array<uint8_t, 16> ip{};  // IPv4 takes the first four
  uint16_t port = 0;
  uint32_t scope = 0;  // the local interface, for a link-local address

  // Nothing for another family. An IPv4 peer of a socket for both families is given as IPv4.
  static std::optional<Address> from(const sockaddr& address);
  socklen_t to(sockaddr_storage& storage) const;

  bool linkLocal() const { return ipv6 && ip[0] == 0xfe && (ip[1] & 0xc0) == 0x80; }
  bool loopback() const;
  bool sameHost(const Address& other) const { return ipv6 == other.ipv6 && ip == other.ip; }
  Address withPort(uint16_t number) const { return {ipv6, ip, number, scope}; }
  std::string host() const;
  std::string text() const;

  bool operator==(const Address&) const = default;
};

}  // namespace hushring
