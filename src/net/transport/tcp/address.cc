#include "net/transport/tcp/address.h"

#include <arpa/inet.h>

#include <algorithm>

#include "base/text.h"

namespace hushring {

std::optional<Address> Address::from(const sockaddr& address) {
  Address result;
  if (address.sa_family == AF_INET) {
    const auto& v4 = reinterpret_cast<const sockaddr_in&>(address);
    std::memcpy(result.ip.data(), &v4.sin_addr, sizeof v4.sin_addr);
    result.port = ntohs(v4.sin_port);
  } else if (address.sa_family == AF_INET6) {
    const auto& v6 = reinterpret_cast<const sockaddr_in6&>(address);
    result.ipv6 = !IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr);
    std::ranges::copy(ConstBytes(v6.sin6_addr.s6_addr).last(result.ipv6 ? 16 : 4), result.ip.begin());
    result.port = ntohs(v6.sin6_port);
    result.scope = v6.sin6_scope_id;
  } else {
    return std::nullopt;
  }
  return result;
}

socklen_t Address::to(sockaddr_storage& storage) const {
  if (ipv6) {
    sockaddr_in6 v6{.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_scope_id = scope};
    std::memcpy(&v6.sin6_addr, ip.data(), sizeof v6.sin6_addr);
    std::memcpy(&storage, &v6, sizeof v6);
    return sizeof v6;
  }
  sockaddr_in v4{.sin_family = AF_INET, .sin_port = htons(port)};
  std::memcpy(&v4.sin_addr, ip.data(), sizeof v4.sin_addr);
  std::memcpy(&storage, &v4, sizeof v4);
  return sizeof v4;
}

bool Address::loopback() const {
  return ipv6 ? std::ranges::equal(ip, in6addr_loopback.s6_addr) : ip[0] == IN_LOOPBACKNET;
}

std::string Address::host() const {
  char text[INET6_ADDRSTRLEN] = {};
  inet_ntop(ipv6 ? AF_INET6 : AF_INET, ip.data(), text, sizeof text);
  return text;
}

std::string Address::text() const { return ipv6 ? concat('[', host(), "]:", port) : concat(host(), ':', port); }

}  // namespace hushring
