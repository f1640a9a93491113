// What the resolver and the routing table say of a host.
#pragma once

#include <vector>

#include "base/text.h"
#include "net/transport/tcp/address.h"

namespace hushring {

struct Resolution {
  std::vector<Address> addresses;  // in the resolver's order
  std::string failure;             // why there are none
};

Resolution lookUp(const HostAndPort& where);
// The address if the host is a numeric one, else nothing.
std::optional<Address> literalAddress(const HostAndPort& where);

// The address, with no port, that a connection to `peer` would come from. Nothing is sent.
std::optional<Address> sourceToward(const Address& peer);
// Whether a connection to it would stay on this machine.
bool isOwnAddress(const Address& address);

// The wildcard address, which covers both families where the kernel has both.
Address everyAddress();

}  // namespace hushring
