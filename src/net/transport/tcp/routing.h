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
// Nothing for a name.
std::optional<Address> literalAddress(const HostAndPort& where);

// The address, with no port, that a connection to `peer` would come from. Nothing is sent.
std::optional<Address> sourceToward(const Address& peer);
// Whether a connection to it would stay on this machine.
bool isOwnAddress(const Address& address);

// To listen on it is to listen on every address, of both families where the kernel has both.
Address everyAddress();

}  // namespace hushring
