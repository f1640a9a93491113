#include "net/connection/acceptor.h"

#include <netinet/tcp.h>
#include <poll.h>

#include <atomic>

#include "base/counters.h"
#include "net/transport/tcp/strangers.h"

namespace hushring {
namespace {

// Beyond the sockets that the listeners expect.
constexpr size_t kMaxStrangers = 64;
constexpr int kMaxAcceptsAtOnce = 32;

std::atomic<size_t> newcomersInProcess;

// How the ids of the process's latest listeners to close began. A peer that gave up, or came a moment too late, may
// still name one, at this port or at the next to have its number.
std::array<std::atomic<uint64_t>, 4096> closedListeners;
std::atomic<size_t> closings;

void rememberClosed(ConstBytes id) noexcept {
  closedListeners[closings++ % closedListeners.size()] = Reader(id).number<uint64_t>();
}

bool wasClosed(const ListenerId& id) {
  const auto known = std::span(closedListeners).first(std::min(closings.load(), closedListeners.size()));
  return std::ranges::any_of(known, [start = Reader(id).number<uint64_t>()](auto& each) { return each == start; });
}

bool wasReset(const Socket& socket) {
  pollfd entry{socket.descriptor(), 0, 0};
  return poll(&entry, 1, 0) > 0;
}

void tell(Socket& socket, Verdict verdict) noexcept {
  try {
    const auto byte = static_cast<uint8_t>(verdict);
    socket.write(ConstBytes(&byte, 1));
  } catch (...) {
    return;  // it has gone already
  }
}

size_t openingBytes(const Preamble& preamble) {
  if (preamble.socket == Preamble::kProbe) return Preamble::kBytes;
  return Preamble::kBytes + (preamble.socket == 0 ? kHandshakeMessageBytes : kJoinBytes);
}

// An opening that an outage swallows comes again up to two time-outs later, and the kernel forgets a half-open
// connection after its last SYN-ACK. The first six take 127 s, and each further one 120 s.
void outlastOutages(const ListeningSocket& socket, Milliseconds timeout) {
  const int retries = static_cast<int>(std::min<int64_t>(6 + timeout / std::chrono::minutes(1), 127));
  setsockopt(socket.descriptor(), IPPROTO_TCP, TCP_SYNCNT, &retries, sizeof retries);
}

}  // namespace

Acceptor::Newcomer::Newcomer() { ++newcomersInProcess; }
Acceptor::Newcomer::~Newcomer() { --newcomersInProcess; }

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
  newcomers_.clear();
}

void Acceptor::add(const ListenerId& id, Client& client) {
  const auto lock = reactor_.lock();
  clients_.emplace(id, &client);
}

void Acceptor::remove(const ListenerId& id) noexcept {
  const auto lock = reactor_.lock();
  if (clients_.erase(id) > 0) rememberClosed(id);
}

void Acceptor::addFamily(const ListenerPrefix& prefix, std::function<void(const ListenerId&)> summon) {
  const auto lock = reactor_.lock();
  if (!families_.emplace(prefix, std::move(summon)).second) {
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

void Acceptor::refuse(Socket& socket, Verdict verdict) noexcept { tell(socket, verdict); }

void Acceptor::acceptSome() {
  for (int i = 0; i < kMaxAcceptsAtOnce; ++i) {
    std::unique_ptr<Socket> socket;
    try {
      socket = socket_.accept();
    } catch (const Error& error) {
      if (!newcomers_.empty()) return evict();
      // Linux reports the lack of a descriptor even when nobody is left to accept.
      if (i > 0) return;
      if (watch_) watch_->mute();  // until the next tick
      while (!clients_.empty()) clients_.begin()->second->onFailure(error);
    }
    if (!socket) return;
    newcomers_.emplace_back().socket = std::move(socket);
    listenTo(std::prev(newcomers_.end()));
    while (crowded()) evict();
  }
}

void Acceptor::listenTo(Newcomers::iterator newcomer) {
  std::optional<Preamble> preamble;
  try {
    preamble = readOpening(*newcomer);
    if (!preamble && !newcomer->watch) {
      newcomer->watch.emplace(reactor_, newcomer->socket->descriptor(),
                              Reactor::Handlers{[this, newcomer] { listenTo(newcomer); }});
    }
  } catch (const Error&) {
    if (newcomer->received > 0 || !wasReset(*newcomer->socket)) return dismiss(newcomer);
    newcomers_.erase(newcomer);  // abandoned by a Dialer
    return;
  }
  if (!preamble) return;
  newcomer->watch.reset();
  Newcomers leaving;
  leaving.splice(leaving.end(), newcomers_, newcomer);
  route(*newcomer, *preamble);
}

// Takes no byte beyond the opening, since records may follow at once.
std::optional<Preamble> Acceptor::readOpening(Newcomer& newcomer) {
  const auto have = [&](size_t bytes) {
    if (newcomer.received < bytes) {
      newcomer.received += newcomer.socket->read(Bytes(newcomer.bytes).first(bytes).subspan(newcomer.received));
    }
    return newcomer.received >= bytes;
  };
  if (!have(Preamble::kBytes)) return std::nullopt;
  const std::optional<Preamble> preamble = Preamble::decode(newcomer.bytes);
  if (!preamble) throw Error(Error::kRemote, "not our protocol");
  return have(openingBytes(*preamble)) ? preamble : std::nullopt;
}

void Acceptor::route(Newcomer& newcomer, const Preamble& preamble) {
  ListenerPrefix prefix;
  Reader(preamble.listener).bytes(prefix);
  const auto family = families_.find(prefix);
  if (preamble.socket == Preamble::kProbe) {
    const bool here = clients_.contains(preamble.listener) || family != families_.end() || announced_.contains(prefix);
    return tell(*newcomer.socket, here ? Verdict::kContinue : Verdict::kUnknownListener);
  }
  if (family != families_.end()) family->second(preamble.listener);
  const auto entry = clients_.find(preamble.listener);
  if (entry == clients_.end()) {
    const bool mistimed =
        (wellKnown_ && !families_.empty()) || announced_.contains(prefix) || wasClosed(preamble.listener);
    if (!mistimed) count(Counter::kStrangers);
    return tell(*newcomer.socket, Verdict::kUnknownListener);
  }
  Client& client = *entry->second;
  const Bytes body = Bytes(newcomer.bytes).first(newcomer.received).subspan(Preamble::kBytes);
  try {
    if (preamble.socket == 0) return client.onHandshake(std::move(newcomer.socket), body);
    client.onJoin(std::move(newcomer.socket), preamble.socket, body);
  } catch (...) {
    client.onFailure(currentError());
  }
}

// Whatever goes on at the other ports, this one has room for the sockets of one connection.
bool Acceptor::crowded() const {
  return newcomers_.size() > kMaxStrangers + clients_.size() * kMaxSockets ||
         (newcomers_.size() > kMaxSockets && newcomersInProcess > descriptorsForStrangers());
}

// A silent one's opening may have come since we last looked.
void Acceptor::evict() {
  const auto suspect = likeliestStranger(newcomers_);
  suspect->received == 0 && suspect->socket->readable() ? listenTo(suspect) : dismiss(suspect);
}

void Acceptor::dismiss(Newcomers::iterator stranger) {
  count(Counter::kStrangers);
  newcomers_.erase(stranger);
}

void Acceptor::tick(Milliseconds elapsed) {
  for (Newcomer& newcomer : newcomers_) newcomer.age += elapsed;
  while (!newcomers_.empty() && newcomers_.front().age > 2 * timeout_) dismiss(newcomers_.begin());
  for (auto entry = clients_.begin(); entry != clients_.end();) (entry++)->second->onTick(elapsed);
  if (watch_) watch_->unmute();
}

}  // namespace hushring
