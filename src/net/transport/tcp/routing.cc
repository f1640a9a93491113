#include "net/transport/tcp/routing.h"

#include <netdb.h>

#include <algorithm>
#include <memory>

#include "base/file.h"
#include "net/transport/tcp/interfaces.h"

namespace hushring {
namespace {

Resolution ask(const HostAndPort& where, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const int status = getaddrinfo(where.host.c_str(), nullptr, &hints, &list);
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(status == 0 ? list : nullptr, freeaddrinfo);
  Resolution found;
  for (const addrinfo* entry = owner.get(); entry; entry = entry->ai_next) {
    const std::optional<Address> address = Address::from(*entry->ai_addr);
    if (address && std::ranges::count(found.addresses, address->withPort(where.port)) == 0) {
      found.addresses.push_back(address->withPort(where.port));
    }
  }
  if (found.addresses.empty()) {
    found.failure = concat("cannot resolve the host ", printable(where.host), ": ",
                           status == 0 ? "it has no IP address" : gai_strerror(status));
  }
  return found;
}

Descriptor datagramSocket(bool ipv6) {
  return Descriptor(socket(ipv6 ? AF_INET6 : AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
}

}  // namespace

Resolution lookUp(const HostAndPort& where) { return ask(where, 0); }

std::optional<Address> literalAddress(const HostAndPort& where) {
  const Resolution found = ask(where, AI_NUMERICHOST);
  return found.addresses.empty() ? std::nullopt : std::optional(found.addresses[0]);
}

// Connecting a datagram socket only makes the kernel choose its route.
std::optional<Address> sourceToward(const Address& peer) {
  const Descriptor datagrams = datagramSocket(peer.ipv6);
  sockaddr_storage storage{};
  auto* raw = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = peer.to(storage);
  if (connect(datagrams.get(), raw, size) != 0 || getsockname(datagrams.get(), raw, &size) != 0) return std::nullopt;
  return Address::from(*raw).value_or(Address()).withPort(0);
}

bool isOwnAddress(const Address& address) {
  if (address.loopback()) return true;
  const std::optional<Address> source = sourceToward(address);
  if (source && source->sameHost(address)) return true;
  return std::ranges::any_of(systemAddresses(), [&](const Interface& each) { return each.address.sameHost(address); });
}

Address everyAddress() { return {.ipv6 = static_cast<bool>(datagramSocket(true))}; }

}  // namespace hushring
