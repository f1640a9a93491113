// The listeners of one member of a group: one for each peer and lane, made when either side first asks for it.
#pragma once

#include "net/connection/listener.h"

namespace hushring {

struct Route {
  uint32_t peer = 0;
  uint16_t lane = 0;

  auto operator<=>(const Route&) const = default;
};

// The id of the listener that the member with this prefix keeps for a route.
ListenerId listenerId(const ListenerPrefix& prefix, Route route);

class ListenerFamily {
 public:
  // Gives nothing for a route that does not exist. It runs on any thread.
  using Binder = std::function<std::optional<Binding>(Route)>;

  ListenerFamily(const Endpoint& endpoint, std::shared_ptr<Acceptor> acceptor, const ListenerPrefix& prefix,
                 Binder binder);
  ~ListenerFamily();

  // The reference lasts as long as the family.
  Listener& listener(Route route);
  // Fails the connections that have not been collected.
  void abort(const Error& cause);
  // The rank of a peer that has aborted such a connection, and its error message.
  std::optional<std::pair<uint32_t, std::string>> peerReport();

 private:
  void createOnDemand(Route route);
  Listener* find(Route route);

  Endpoint endpoint_;
  std::shared_ptr<Acceptor> acceptor_;
  ListenerPrefix prefix_;
  Binder binder_;

  // Under the reactor's lock.
  std::map<Route, Listener> listeners_;
  std::optional<Route> provisional_;  // the latest on-demand listener, unless the owner has asked for it since
};

}  // namespace hushring
