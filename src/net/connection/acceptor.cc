#include "net/connection/acceptor.h"

#include <netinet/tcp.h>
#include <poll.h>

#include <atomic>

#include "base/counters.h"
#include "base/log.h"
#include "net/transport/tcp/strangers.h"

namespace hushring {
namespace {

// How many pending sockets a port keeps beyond those that its listeners expect.
constexpr size_t kMaxStrangers = 64;
constexpr int kMaxAcceptsAtOnce = 32;

std::atomic<size_t> pendingInProcess;

// The first 8 bytes of the ids of recently closed listeners. A peer that gave up or came late may still name one, at
// this port or a later one with the same number, and must not count as a stranger.
std::array<std::atomic<uint64_t>, 4096> closedListeners;
std::atomic<size_t> closings;

uint64_t startOf(const uint8_t* id) noexcept {
  uint64_t start = 0;
  std::memcpy(&start, id, sizeof start);
  return start;
}

void rememberClosed(ConstBytes id) noexcept {
  closedListeners[closings++ % closedListeners.size()] = startOf(id.data());
}

bool wasClosed(const ListenerId& id) {
  const auto known = std::span(closedListeners).first(std::min(closings.load(), closedListeners.size()));
  return std::ranges::any_of(known, [start = startOf(id.data())](auto& each) { return each == start; });
}

bool wasReset(const Socket& socket) {
  pollfd entry{socket.descriptor(), 0, 0};
  return poll(&entry, 1, 0) > 0;
}

void sendVerdict(Socket& socket, Verdict verdict) noexcept {
  try {
    const auto byte = static_cast<uint8_t>(verdict);
    socket.write(ConstBytes(&byte, 1));
  } catch (...) {
    return;  // the peer has already gone
  }
}

size_t openingBytes(const Preamble& preamble) {
  if (preamble.socket == Preamble::kProbe) return Preamble::kBytes;
  return Preamble::kBytes + (preamble.socket == 0 ? kHandshakeMessageBytes : kJoinBytes);
}

// Raises the SYN-ACK retries so that a half-open connection survives an outage: a lost opening is retransmitted up to
// two time-outs later. The first six retries take 127 s, and each further one 120 s.
void outlastOutages(const ListeningSocket& socket, Milliseconds timeout) {
  const int retries = static_cast<int>(std::min<int64_t>(6 + timeout / std::chrono::minutes(1), 127));
  setsockopt(socket.descriptor(), IPPROTO_TCP, TCP_SYNCNT, &retries, sizeof retries);
}

}  // namespace

Acceptor::PendingSocket::PendingSocket() { ++pendingInProcess; }
Acceptor::PendingSocket::~PendingSocket() { --pendingInProcess; }

Acceptor::Acceptor(Reactor& reactor, const Address& host, const Settings& settings)
    : reactor_(reactor),
      timeout_(settings.timeout),
      wellKnown_(host.port != 0),
      socket_(host, host.port ? PortRange{host.port, host.port} : settings.ports) {
  outlastOutages(socket_, timeout_);
  const auto lock = reactor_.lock();
  watch_.emplace(
      reactor_, socket_.descriptor(),
      Reactor::Handlers{[this] { acceptSome(); }, [this](Milliseconds elapsed) { tick(elapsed); }, timeout_ / 8});
}

Acceptor::~Acceptor() {
  const auto lock = reactor_.lock();
  watch_.reset();
  pendingSockets_.clear();
}

void Acceptor::add(const ListenerId& id, Client& client) {
  const auto lock = reactor_.lock();
  clients_.emplace(id, &client);
}

void Acceptor::remove(const ListenerId& id) noexcept {
  const auto lock = reactor_.lock();
  if (clients_.erase(id) > 0) rememberClosed(id);
}

void Acceptor::addFamily(const ListenerPrefix& prefix, std::function<void(const ListenerId&)> createOnDemand) {
  const auto lock = reactor_.lock();
  if (!families_.emplace(prefix, std::move(createOnDemand)).second) {
    throw Error(Error::kUsage, "a communicator of this name and number is already being made at ", address().text());
  }
}

void Acceptor::removeFamily(const ListenerPrefix& prefix) noexcept {
  const auto lock = reactor_.lock();
  families_.erase(prefix);
}

void Acceptor::announce(const ListenerPrefix& prefix) {
  const auto lock = reactor_.lock();
  announced_.insert(prefix);
}

void Acceptor::withdraw(const ListenerPrefix& prefix) noexcept {
  const auto lock = reactor_.lock();
  announced_.erase(prefix);
  rememberClosed(prefix);
}

void Acceptor::refuse(Socket& socket, Verdict verdict) noexcept { sendVerdict(socket, verdict); }

void Acceptor::acceptSome() {
  for (int i = 0; i < kMaxAcceptsAtOnce; ++i) {
    std::unique_ptr<Socket> socket;
    try {
      socket = socket_.accept();
    } catch (const Error& error) {
      if (!pendingSockets_.empty()) return evict();
      // Linux reports the lack of a descriptor even when nobody is left to accept.
      if (i > 0) return;
      if (watch_) watch_->mute();  // until the next tick
      while (!clients_.empty()) clients_.begin()->second->onFailure(error);
    }
    if (!socket) return;
    pendingSockets_.emplace_back().socket = std::move(socket);
    readPending(std::prev(pendingSockets_.end()));
    while (overLimit()) evict();
  }
}

void Acceptor::readPending(PendingSockets::iterator pending) {
  std::optional<Preamble> preamble;
  try {
    preamble = readOpening(*pending);
    if (!preamble && !pending->watch) {
      pending->watch.emplace(reactor_, pending->socket->descriptor(),
                             Reactor::Handlers{[this, pending] { readPending(pending); }});
    }
  } catch (const Error&) {
    if (pending->received > 0 || !wasReset(*pending->socket)) return dropStranger(pending);
    pendingSockets_.erase(pending);  // abandoned by a Dialer
    return;
  }
  if (!preamble) return;
  pending->watch.reset();
  PendingSockets leaving;
  leaving.splice(leaving.end(), pendingSockets_, pending);
  route(*pending, *preamble);
}

// Takes no byte beyond the opening, since records may follow at once.
std::optional<Preamble> Acceptor::readOpening(PendingSocket& pending) {
  const auto have = [&](size_t bytes) {
    if (pending.received < bytes) {
      pending.received += pending.socket->read(Bytes(pending.bytes).first(bytes).subspan(pending.received));
    }
    return pending.received >= bytes;
  };
  const bool whole = have(Preamble::kBytes);
  // Another version's preamble may be shorter than ours.
  if (pending.received >= Preamble::kFrozenBytes) {
    const uint16_t version = Preamble::versionOf(pending.bytes).value_or(kProtocolVersion);
    if (version != kProtocolVersion) {
      answerOtherVersion(pending, version);
      throw Error(Error::kRemote, "not our version");
    }
  }
  if (!whole) return std::nullopt;
  const std::optional<Preamble> preamble = Preamble::decode(pending.bytes);
  if (!preamble) throw Error(Error::kRemote, "not our protocol");
  return have(openingBytes(*preamble)) ? preamble : std::nullopt;
}

// The rest of such a preamble cannot be read, so no listener is failed. Anybody can send one, so a port warns once.
void Acceptor::answerOtherVersion(PendingSocket& pending, uint16_t version) {
  if (!std::exchange(warnedOfVersion_, true)) {
    logWarning(versionsDiffer("a connection from " + pending.socket->peer().host(), version));
  }
  pending.socket->write(ConstBytes(VersionAnswer::ours()));
  pending.socket->read(Bytes(pending.bytes));  // closing over unread bytes would reset the socket
}

void Acceptor::route(PendingSocket& pending, const Preamble& preamble) {
  ListenerPrefix prefix;
  Reader(preamble.listener).bytes(prefix);
  const auto family = families_.find(prefix);
  if (preamble.socket == Preamble::kProbe) {
    const bool here = clients_.contains(preamble.listener) || family != families_.end() || announced_.contains(prefix);
    return sendVerdict(*pending.socket, here ? Verdict::kContinue : Verdict::kUnknownListener);
  }
  if (family != families_.end()) family->second(preamble.listener);
  const auto entry = clients_.find(preamble.listener);
  if (entry == clients_.end()) {
    const bool mistimed =
        (wellKnown_ && !families_.empty()) || announced_.contains(prefix) || wasClosed(preamble.listener);
    if (!mistimed) count(Counter::kStrangers);
    return sendVerdict(*pending.socket, Verdict::kUnknownListener);
  }
  Client& client = *entry->second;
  const Bytes body = Bytes(pending.bytes).first(pending.received).subspan(Preamble::kBytes);
  try {
    if (preamble.socket == 0) return client.onHandshake(std::move(pending.socket), body);
    client.onJoin(std::move(pending.socket), preamble.socket, body);
  } catch (...) {
    client.onFailure(currentError());
  }
}

// Whether a pending socket must be dropped. The process-wide limit always leaves a port room for one connection.
bool Acceptor::overLimit() const {
  return pendingSockets_.size() > kMaxStrangers + clients_.size() * kMaxSockets ||
         (pendingSockets_.size() > kMaxSockets && pendingInProcess > descriptorsForStrangers());
}

// Drops the likeliest stranger. If it has been silent and is now readable, reads it instead: it may be a real peer.
void Acceptor::evict() {
  const auto victim = likeliestStranger(pendingSockets_);
  victim->received == 0 && victim->socket->readable() ? readPending(victim) : dropStranger(victim);
}

void Acceptor::dropStranger(PendingSockets::iterator stranger) {
  count(Counter::kStrangers);
  pendingSockets_.erase(stranger);
}

void Acceptor::tick(Milliseconds elapsed) {
  for (PendingSocket& pending : pendingSockets_) pending.age += elapsed;
  while (!pendingSockets_.empty() && pendingSockets_.front().age > 2 * timeout_) dropStranger(pendingSockets_.begin());
  for (auto entry = clients_.begin(); entry != clients_.end();) (entry++)->second->onTick(elapsed);
  if (watch_) watch_->unmute();
}

}  // namespace hushring
