// An IP address with a port. The core's Address needs libstdc++.
#pragma once

#include <arpa/inet.h>

#include <charconv>
#include <cstring>
#include <optional>
#include <string_view>

namespace hushring::guard {

struct Endpoint {
  in6_addr ip{};  // IPv4 is mapped
  uint16_t port = 0;

  // Nothing for another family.
  static std::optional<Endpoint> from(const sockaddr* address, socklen_t size) {
    if (address && size >= sizeof(sockaddr_in) && address->sa_family == AF_INET) {
      const auto* v4 = reinterpret_cast<const sockaddr_in*>(address);
      return Endpoint{mapped(v4->sin_addr), ntohs(v4->sin_port)};
    }
    if (address && size >= offsetof(sockaddr_in6, sin6_scope_id) && address->sa_family == AF_INET6) {
      const auto* v6 = reinterpret_cast<const sockaddr_in6*>(address);
      return Endpoint{v6->sin6_addr, ntohs(v6->sin6_port)};
    }
    return std::nullopt;
  }

  // Takes a numeric address alone.
  static std::optional<Endpoint> ofHost(std::string_view host) {
    char text[INET6_ADDRSTRLEN] = {};
    if (host.empty() || host.size() >= sizeof text) return std::nullopt;
    std::memcpy(text, host.data(), host.size());
    if (in_addr v4{}; inet_pton(AF_INET, text, &v4) == 1) return Endpoint{mapped(v4)};
    if (in6_addr v6{}; inet_pton(AF_INET6, text, &v6) == 1) return Endpoint{v6};
    return std::nullopt;
  }

  // Takes "10.0.0.7:29500" or "[fd00::7]:29500".
  static std::optional<Endpoint> parse(std::string_view text) {
    const size_t colon = text.rfind(':'), bracket = text.starts_with('[');
    if (colon == std::string_view::npos || colon < 2 * bracket) return std::nullopt;
    std::optional<Endpoint> endpoint = ofHost({text.data() + bracket, colon - 2 * bracket});
    if (endpoint) endpoint->port = portIn(text);
    return endpoint;
  }

  // The number after the last colon, or zero.
  static uint16_t portIn(std::string_view text) {
    uint16_t number = 0;
    std::from_chars(text.data() + (text.rfind(':') + 1), text.data() + text.size(), number);
    return number;
  }

  bool v4() const { return IN6_IS_ADDR_V4MAPPED(&ip); }
  bool wildcard() const { return v4() ? ip.s6_addr32[3] == 0 : IN6_IS_ADDR_UNSPECIFIED(&ip); }
  bool loopback() const { return v4() ? ip.s6_addr[12] == IN_LOOPBACKNET : IN6_IS_ADDR_LOOPBACK(&ip); }
  std::string_view ipBytes() const { return {reinterpret_cast<const char*>(&ip), sizeof ip}; }

 private:
  static in6_addr mapped(in_addr v4) {
    in6_addr v6{};
    v6.s6_addr32[2] = htonl(0xffff);
    v6.s6_addr32[3] = v4.s_addr;
    return v6;
  }
};

}  // namespace hushring::guard
