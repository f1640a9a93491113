// The rails that a connection's data can be striped over.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "net/transport/transport.h"

namespace hushring {

class Acceptor;

// What trials over verbs have shown, so that not every connection waits for the same dead path.
struct TrialHistory {
  struct Failure {
    std::chrono::steady_clock::time_point time;
    QueuePairs::RailSet rails;
  };

  // By the peer's host, our first NIC and the peer's.
  std::map<std::tuple<std::string, size_t, size_t>, Failure> failures;
  std::set<size_t> matchedNics;  // peers' NICs that were reached only from ours of the same number
  bool anyPassed = false;
};

// Data socket k of a connection over r rails uses rail (k - 1) mod r at each end.
struct Rails {
  const Transport& transport;
  Interface primary;  // where handles point, so for handshakes, control sockets, and data that no rail can carry
  std::vector<Interface> nics;
  std::vector<size_t> fabricNics;  // their numbers among the transport's, if it has a fabric
  std::function<std::shared_ptr<Acceptor>(const Address&)> acceptor;
  // When a peer's rail was last found out of reach, by the peer's address and the rail's. Under the reactor's lock.
  mutable std::map<std::pair<std::string, std::string>, std::chrono::steady_clock::time_point> unreachable;
  mutable TrialHistory trials;  // under the reactor's lock too

  unsigned count() const { return nics.size(); }
  const Interface& nic(unsigned rail) const { return nics.at(rail); }
  std::unique_ptr<FabricSocket> open(unsigned rail, bool sending) const {
    return transport.fabric->open(fabricNics.at(rail), sending);
  }
};

}  // namespace hushring
