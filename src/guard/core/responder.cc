#include "guard/core/responder.h"

#include <netinet/tcp.h>

#include "guard/core/connection.h"
#include "net/transport/tcp/strangers.h"

namespace hushring::guard {
namespace {

// Bounds the memory and the timers of strangers where descriptors are plenty.
constexpr size_t kMostHandshakes = 2048;

// Of all listeners, oldest first.
auto& unfinished() { return Loop::own<std::list<Responder*>>(); }

}  // namespace

Responder::Responder(std::weak_ptr<Listener> listener, Descriptor tcp, const Names& names, bool anyAddress)
    : listener_(std::move(listener)),
      tcp_(std::move(tcp)),
      names_(names),
      handshake_(Role::kResponder, jobKey(), {addressOf(names.own), anyAddress, settings().job}, settings().rekeyBytes),
      limit_(settings().timeout) {}

void Responder::start() {
  if (unfinished().size() >= std::min(descriptorsForStrangers(), kMostHandshakes)) evictOne();
  place_ = unfinished().insert(unfinished().end(), this);
  setOption(tcp_.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  Loop::get().startTicking(*this);
  Loop::get().watch(tcp_.get(), *this, Side::kTcp);
  hear();
}

void Responder::onEvents(Side, uint32_t) { hear(); }

void Responder::hear() {
  for (;;) {
    const ssize_t got = recv(tcp_.get(), handshake_.space().data(), handshake_.space().size(), MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN) return;
    if (got <= 0) return leave();  // a health check, or a caller that has given up and says why itself
    handshake_.take(got);
    if (handshake_.done()) return admit();
    sendBytes(tcp_.get(), handshake_.output());
  }
}

// The caller's `connect` returns only when its connection is queued, since NCCL matches equal tags by their order.
void Responder::admit() {
  const std::vector<uint8_t> queued = handshake_.output();
  const std::shared_ptr<Listener> listener = listener_.lock();
  if (!listener || !listener->open()) return turnAway(Answer::kClosed);

  auto standIn = std::make_shared<StandIn>(StandIn::kConnected, names_);
  standIn->reported = true;
  auto lock = lockStandIns();
  SocketPair pair = SocketPair::forConnection(false);
  Descriptor theirs = privateCopy(std::exchange(pair.theirs, {}).get());
  addStandIn(theirs.get(), standIn);
  Loop::unwatch(tcp_.get());
  standIn->tcp = std::move(tcp_);
  lock.unlock();

  Ends ends(std::move(standIn), std::move(pair.ours));
  leave();
  listener->enqueue(std::move(theirs), {names_, true});
  sendBytes(ends.tcp(), queued);
  const auto lostOpening = [of = listener_] {
    if (const std::shared_ptr<Listener> still = of.lock()) still->noteLostOpening();
  };
  Loop::get().add(std::make_shared<Connection>(std::move(ends), std::move(handshake_).finish(), lostOpening));
}

// A real caller that was merely stopped dials again.
void Responder::advance() {
  if (limit_.expired()) turnAway(Answer::kBusy);
}

void Responder::fail(const Error& cause) {
  const Address peer = addressOf(names_.peer);
  warnOnce(concat("the guard on ", addressOf(names_.own).text(), " refused ", peer.text()), cause.what(), peer.host());
  if (cause.kind() == Error::kSystem) return turnAway(Answer::kBusy);
  const std::vector<uint8_t> answer = handshake_.output();
  sendBytes(tcp_.get(), answer);
  // A caller in clear gets an error, and not an end that might look orderly.
  if (answer.empty()) disconnect(tcp_.get());
  leave();
}

void Responder::turnAway(Answer answer) {
  if (tcp_) sendBytes(tcp_.get(), encodeAnswer(answer));
  leave();
}

void Responder::leave() {
  if (place_) unfinished().erase(*place_);
  place_.reset();
  Loop::unwatch(tcp_.get());
  tcp_ = {};
  Loop::get().finish(*this);
}

// A real caller greets in one piece as soon as it has connected, and joins a round trip later.
void Responder::evictOne() {
  if (unfinished().empty()) return;
  const auto unkeyed =
      std::ranges::find_if(unfinished(), [](const Responder* each) { return !each->handshake_.keyed(); });
  (unkeyed != unfinished().end() ? *unkeyed : unfinished().front())->turnAway(Answer::kBusy);
}

void Responder::turnAwayAllOf(const Listener& listener) {
  for (auto next = unfinished().begin(); next != unfinished().end();) {
    if (Responder* const each = *next++; each->listener_.lock().get() == &listener) each->turnAway(Answer::kClosed);
  }
}

}  // namespace hushring::guard
