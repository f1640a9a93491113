#include "net/connection/listener.h"

#include <sys/socket.h>

#include <algorithm>

#include "base/counters.h"
#include "base/log.h"
#include "net/connection/liveness.h"

namespace hushring {
namespace {

// Bounds the handshakes in progress. Besides the real peer's own, only replays of its first message can get this far.
constexpr size_t kMaxCandidates = 16;

// Writes once and does not retry, since a new socket's buffer has room for all that a handshake sends.
bool answer(Socket& socket, ConstBytes bytes) {
  try {
    return socket.write(bytes) == bytes.size();
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Listener::Listener(const Endpoint& endpoint, std::shared_ptr<Acceptor> acceptor, Binding binding,
                   const std::optional<ListenerId>& id)
    : endpoint_(endpoint),
      acceptor_(std::move(acceptor)),
      binding_(std::move(binding)),
      handle_{.address = acceptor_->address(), .key = endpoint.key.fingerprint()} {
  if (id) {
    handle_.listener = *id;
  } else {
    fillRandom(handle_.listener);
  }
  acceptor_->add(handle_.listener, *this);
}

// Under the lock, so that the last listener's port is closed before anyone tries to open it again.
Listener::~Listener() {
  const auto lock = endpoint_.reactor.lock();
  conclude();
  rails_.clear();
  acceptor_.reset();
}

void Listener::openAhead(unsigned sockets) {
  for (unsigned i = 0; i < sockets; ++i) {
    const unsigned rail = i % endpoint_.rails->count();
    std::unique_ptr<FabricSocket> fabricSocket = endpoint_.rails->open(rail, false);
    const auto lock = endpoint_.reactor.lock();
    opened_.emplace(rail, std::move(fabricSocket));
  }
}

std::unique_ptr<FabricSocket> Listener::takeFabricSocket(unsigned rail) {
  auto opened = opened_.extract(rail);
  return opened ? std::move(opened.mapped()) : endpoint_.rails->open(rail, false);
}

std::optional<Session> Listener::poll() {
  awaited_ = true;
  if (!concluded_) return std::nullopt;  // callers spin on this, and must not keep the lock from the reactor
  const auto lock = endpoint_.reactor.lock();
  if (failure_) throw Error(failure_->kind(), "cannot accept on ", handle_.address.text(), ": ", failure_->what());
  if (!session_) throw Error(Error::kUsage, "a listener serves one connection, and this one has been accepted");
  return std::exchange(session_, std::nullopt);
}

void Listener::abort(const Error& cause) {
  const auto lock = endpoint_.reactor.lock();
  if (session_) session_->control->fail(cause);
}

std::optional<std::string> Listener::peerReport() {
  const auto lock = endpoint_.reactor.lock();
  return session_ ? session_->control->peerReport() : std::nullopt;
}

std::optional<std::string> Listener::otherJob() {
  const auto lock = endpoint_.reactor.lock();
  return otherJob_;
}

void Listener::onHandshake(std::unique_ptr<Socket> socket, ConstBytes message) {
  const std::string host = socket->peer().host();
  NoiseHandshake noise = binding_.handshake(Role::kResponder, endpoint_.key, handle_.listener);
  Hello::Encoded encoded;
  try {
    noise.read(message, encoded);
  } catch (const Error&) {
    count(Counter::kAuthFailures);
    handshakeError_.emplace(Error::kAuthentication, "a handshake from ", host,
                            " failed authentication: the keys differ (ours has ", "fingerprint ", hex(handle_.key),
                            "), it is another communicator's, or bytes were changed");
    return Acceptor::refuse(*socket, Verdict::kBadHandshake);
  }

  const Hello peer = Hello::decode(encoded);
  const Hello own = endpoint_.hello(binding_, peer.sockets);
  std::vector<uint8_t> reply(1 + kHandshakeMessageBytes);
  reply[0] = static_cast<uint8_t>(Verdict::kContinue);
  noise.write(own.encode(), Bytes(reply).subspan(1));
  const SessionKeys keys(endpoint_, Role::kResponder, noise.split(), own, peer);
  handshakeError_.emplace(Error::kRemote, peer.name, " (", host, ") began a handshake and did not finish it within ",
                          describeTimeout(endpoint_.settings.timeout));
  const bool answered = answer(*socket, reply);
  // Another job's rank, or a replay of one, must not cost this job its listener.
  if (std::optional<std::string> conflict = own.jobConflict(peer)) {
    handshakeError_.emplace(Error::kUsage, *conflict);
    if (!otherJob_) logWarning("refused a connection from ", host, ": ", *conflict);
    otherJob_ = std::move(conflict);
    return;
  }
  keys.requireAgreement();  // after the answer, so that the peer can name both values too
  if (!answered) return;

  const Digest firstMessageHash = sha256({message});
  makeRoom();
  const auto candidate = candidates_.emplace(candidates_.end(), std::move(socket), keys);
  candidate->firstMessageHash = firstMessageHash;
  candidate->control->keepAlive(endpoint_.settings.timeout);
  if (!keys.routed()) return;
  Routes routes;
  try {
    routes = prepareRoutes(*candidate);
  } catch (const Error& error) {
    answer(*candidate->control, keys.sealRefusal(error));
    if (!keys.overVerbs() || !keys.canFallBack()) throw;
    logInfo("cannot use verbs with ", peer.name, ", which will come again over TCP: ", error.what());
    candidates_.erase(candidate);
    return;
  }
  if (!answer(*candidate->control, keys.sealRoutes(routes))) {
    candidates_.erase(candidate);
  } else if (keys.overFabric()) {
    candidate->routes.resize(routes.size() * kRouteBytes);
    candidate->watch.emplace(endpoint_.reactor, candidate->control->descriptor(),
                             Reactor::Handlers{[this, candidate] { readRoutes(candidate); }});
  }
}

// Evicts the newest candidate that repeats an earlier one's first message. Replays can then displace the real peer only
// by both filling the list before it and following it. With no duplicate, evicts the oldest, which may be a replay from
// an earlier job with this key.
void Listener::makeRoom() {
  if (candidates_.size() < kMaxCandidates) return;
  auto leaving = candidates_.begin();
  for (auto each = candidates_.begin(); each != candidates_.end(); ++each) {
    if (std::ranges::find(candidates_.begin(), each, each->firstMessageHash, &Candidate::firstMessageHash) != each)
      leaving = each;
  }
  candidates_.erase(leaving);
}

Routes Listener::prepareRoutes(Candidate& candidate) {
  const Rails& rails = *endpoint_.rails;
  if (candidate.keys.overVerbs()) {
    const auto nics = std::span(rails.fabricNics).first(candidate.keys.rails());
    candidate.queuePairs = rails.transport.fabric->openQueuePairs(nics, false);
    return {candidate.queuePairs->address()};
  }
  Routes routes;
  for (unsigned i = 0; i < candidate.data.size(); ++i) {
    const unsigned rail = i % candidate.keys.rails();
    if (candidate.keys.overFabric()) {
      routes.push_back(candidate.fabricSockets.emplace_back(takeFabricSocket(rail))->address());
      continue;
    }
    const Address& host = rails.nic(rail).address;
    const std::shared_ptr<Acceptor> port = host.sameHost(rails.primary.address) ? acceptor_ : rails.acceptor(host);
    if (port != acceptor_ && std::ranges::count(rails_, port, &Rail::acceptor) == 0) {
      port->add(handle_.listener, rails_.emplace_back(*this, port));
    }
    routes.push_back(encodeRoute(host.withPort(port->address().port)));
  }
  return routes;
}

void Listener::readRoutes(Candidates::iterator candidate) {
  try {
    candidate->routeBytes += candidate->control->read(Bytes(candidate->routes).subspan(candidate->routeBytes));
  } catch (const Error&) {
    candidates_.erase(candidate);
    return;
  }
  if (candidate->routeBytes < candidate->routes.size()) return;
  try {
    const SessionKeys& keys = candidate->keys;
    if (keys.overVerbs() && !candidate->inTrial) return awaitTrial(*candidate);
    candidate->watch.reset();
    if (keys.overVerbs()) {
      const std::vector<uint8_t> passed = keys.openTrialRecord(candidate->routes);
      if (passed.size() != 1) throw Error(Error::kRemote, "the peer sent something else in place of a trial's outcome");
      candidate->queuePairs->keepRails(passed[0]);
      session_ = keys.establish(std::move(candidate->control), std::move(candidate->queuePairs));
    } else {
      const Routes routes = keys.openRoutes(candidate->routes);
      for (size_t i = 0; i < routes.size(); ++i) candidate->fabricSockets[i]->meet(routes[i]);
      session_ = keys.establish(std::move(candidate->control), std::move(candidate->fabricSockets));
    }
    conclude();
  } catch (...) {
    const Error error = currentError();
    if (error.kind() != Error::kAuthentication) return onFailure(error);
    handshakeError_ = error;  // the real peer may still come
    candidates_.erase(candidate);
  }
}

// The initiator decides what becomes of a path that fails, since it may have another. Its time starts again, as the
// trial may take a whole time-out.
void Listener::awaitTrial(Candidate& candidate) {
  const std::vector<uint8_t> route = candidate.keys.openRoutes(candidate.routes).at(0);
  std::optional<Error> obstacle;
  try {
    candidate.queuePairs->meet(route);
  } catch (const Error& error) {
    obstacle = error;
  }
  answer(*candidate.control,
         obstacle ? candidate.keys.sealTrialRefusal(*obstacle) : candidate.keys.sealTrialRecord({}));
  candidate.inTrial = true;
  candidate.routeBytes = 0;
  candidate.spokeAt.reset();
  candidate.age = candidate.answeredAt = {};
}

void Listener::onJoin(std::unique_ptr<Socket> socket, unsigned number, Bytes join) {
  const auto candidate = std::ranges::find_if(candidates_, [&](const Candidate& each) {
    return std::ranges::equal(each.keys.handshakeHash(), join.first(sizeof(Digest)));
  });
  if (candidate == candidates_.end() || candidate->keys.overFabric() || number > candidate->data.size() ||
      candidate->data[number - 1]) {
    return count(Counter::kStrangers);
  }
  HeaderStream headers = candidate->keys.dataHeaders(number);
  try {
    if (headers.open(join.subspan(sizeof(Digest))).kind != RecordKind::kJoin) return;
  } catch (const Error& error) {
    handshakeError_ = error;
    return;  // the real socket may still come
  }
  candidate->data[number - 1] = DataSocket{std::move(socket), std::move(headers)};
  if (!std::ranges::all_of(candidate->data, [](const auto& each) { return each.has_value(); })) return;

  std::vector<DataSocket> sockets;
  for (auto& each : candidate->data) {
    if (each) sockets.push_back(std::move(*each));
  }
  session_ = candidate->keys.establish(std::move(candidate->control), std::move(sockets));
  conclude();
}

// Whether a candidate has timed out. An initiator writes to its control socket only after its Joins, so bytes there
// show that the path is up. After an outage shorter than the time-out, TCP then retransmits a Join within one time-out.
// A rail has its own path, about which those bytes say nothing, so it gets the longer limit.
bool Listener::timedOut(Candidate& candidate, Milliseconds elapsed) {
  const Milliseconds timeout = endpoint_.settings.timeout;
  candidate.age += elapsed;
  uint8_t byte = 0;
  const ssize_t peeked = recv(candidate.control->descriptor(), &byte, 1, MSG_PEEK);
  const bool hungUp = peeked == 0 || (peeked < 0 && errno != EAGAIN);
  if (!candidate.spokeAt && (peeked > 0 || candidate.routeBytes > 0)) candidate.spokeAt = candidate.age;
  const bool onRails = candidate.keys.routed() && !candidate.keys.overFabric();
  if (candidate.spokeAt) return candidate.age - *candidate.spokeAt >= (onRails ? outageLimit(timeout) : timeout);
  const uint32_t segments = candidate.control->segmentsReceived().value_or(candidate.segments);
  if (std::exchange(candidate.segments, segments) != segments) candidate.answeredAt = candidate.age;
  if (candidate.age < timeout) return false;
  if (hungUp) return true;
  if (!endpoint_.underNccl) return candidate.age >= outageLimit(timeout);
  const Milliseconds silence = candidate.age - candidate.answeredAt;
  if (silence <= 2 * Socket::probeInterval(timeout) && !std::exchange(candidate.warned, true)) {
    logWarning(candidate.keys.peer().name, " (", candidate.control->peer().host(), ") began a handshake ",
               describeTimeout(timeout), " ago; still waiting while its machine answers, since it may only be frozen");
  }
  return silence >= outageLimit(timeout);
}

void Listener::onTick(Milliseconds elapsed) {
  const Milliseconds timeout = endpoint_.settings.timeout;
  candidates_.remove_if([&](Candidate& candidate) { return timedOut(candidate, elapsed); });
  if (waitsForEver_) return;
  if (handshakeError_) {
    sinceHandshakeError_ += elapsed;
    if (sinceHandshakeError_ >= timeout && candidates_.empty()) onFailure(*handshakeError_);
  } else if (awaited_ && awaitedFor_ < timeout) {
    awaitedFor_ += elapsed;
    if (awaitedFor_ < timeout) return;
    logWarning("no peer has connected to ", handle_.address.text(), " for ", describeTimeout(timeout),
               "; still waiting, since it may only be late");
  }
}

void Listener::onFailure(const Error& error) {
  failure_ = error;
  conclude();
}

void Listener::conclude() {
  acceptor_->remove(handle_.listener);
  for (const Rail& rail : rails_) rail.acceptor->remove(handle_.listener);
  candidates_.clear();
  opened_.clear();
  concluded_ = true;
}

}  // namespace hushring
