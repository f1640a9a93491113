// The ways that a connection's data can take, and how its two ends tell each other of them.
#pragma once

#include <functional>

#include "net/transport.h"

namespace hushring {

class Acceptor;

// Data socket k of a connection over r rails uses rail (k - 1) mod r at each end.
struct Rails {
  const Transport& transport;
  std::vector<size_t> nics;  // among the transport's
  std::function<std::shared_ptr<Acceptor>(const Address&)> acceptor;

  unsigned count() const { return nics.size(); }
  const Interface& nic(unsigned rail) const { return transport.nics.at(nics.at(rail)); }
  std::unique_ptr<Conduit> open(unsigned rail, bool sending) const {
    return transport.fabric->open(nics.at(rail), sending);
  }
};

}  // namespace hushring
