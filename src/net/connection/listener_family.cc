#include "net/connection/listener_family.h"

namespace hushring {

ListenerId listenerId(const ListenerPrefix& prefix, Route route) {
  ListenerId id;
  Writer(id).bytes(prefix).number(route.peer).number(route.lane);
  return id;
}

ListenerFamily::ListenerFamily(const Endpoint& endpoint, std::shared_ptr<Acceptor> acceptor,
                               const ListenerPrefix& prefix, Binder binder)
    : endpoint_(endpoint), acceptor_(std::move(acceptor)), prefix_(prefix), binder_(std::move(binder)) {
  acceptor_->addFamily(prefix_, [this](const ListenerId& id) {
    Reader reader(ConstBytes(id).subspan(prefix_.size()));
    createOnDemand({.peer = reader.number<uint32_t>(), .lane = reader.number<uint16_t>()});
  });
}

ListenerFamily::~ListenerFamily() {
  const auto lock = endpoint_.reactor.lock();
  acceptor_->removeFamily(prefix_);
  listeners_.clear();
  acceptor_.reset();
}

// An unauthenticated peer can request any (rank, lane), and there may be millions. To bound memory, drop the previous
// on-demand listener unless a handshake with it has authenticated.
void ListenerFamily::createOnDemand(Route route) {
  if (provisional_ && listeners_.at(*provisional_).idle()) listeners_.erase(*provisional_);
  provisional_.reset();
  if (!listeners_.contains(route) && find(route)) provisional_ = route;
}

Listener* ListenerFamily::find(Route route) {
  if (const auto known = listeners_.find(route); known != listeners_.end()) return &known->second;
  std::optional<Binding> binding = binder_(route);
  if (!binding) return nullptr;
  Listener& fresh = listeners_.try_emplace(route, endpoint_, acceptor_, std::move(*binding), listenerId(prefix_, route))
                        .first->second;
  fresh.waitForEver();
  return &fresh;
}

Listener& ListenerFamily::listener(Route route) {
  const auto lock = endpoint_.reactor.lock();
  if (provisional_ == route) provisional_.reset();
  Listener* found = find(route);
  if (!found) throw Error(Error::kInternal, "there is no lane ", route.lane, " from rank ", route.peer);
  return *found;
}

void ListenerFamily::abort(const Error& cause) {
  const auto lock = endpoint_.reactor.lock();
  for (auto& [route, each] : listeners_) each.abort(cause);
}

std::optional<std::pair<uint32_t, std::string>> ListenerFamily::peerReport() {
  const auto lock = endpoint_.reactor.lock();
  for (auto& [route, each] : listeners_) {
    if (const auto words = each.peerReport()) return {{route.peer, *words}};
  }
  return std::nullopt;
}

}  // namespace hushring
