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
    summon({.peer = reader.number<uint32_t>(), .lane = reader.number<uint16_t>()});
  });
}

ListenerFamily::~ListenerFamily() {
  const auto lock = endpoint_.reactor.lock();
  acceptor_->removeFamily(prefix_);
  listeners_.clear();
  acceptor_.reset();
}

// Anyone can name a route, and there may be millions. So a listener stays only if its caller had the key.
void ListenerFamily::summon(Route route) {
  if (onTrial_ && listeners_.at(*onTrial_).idle()) listeners_.erase(*onTrial_);
  onTrial_.reset();
  if (!listeners_.contains(route) && find(route)) onTrial_ = route;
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
  if (onTrial_ == route) onTrial_.reset();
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
