#include "net/connection/connector.h"

#include "base/counters.h"
#include "base/log.h"
#include "net/connection/liveness.h"

namespace hushring {
namespace {

using namespace std::chrono_literals;

// A listener that is flooded with strangers may drop a real peer among them.
constexpr unsigned kMaxHangUps = 5;
// With the wrong key we still attempt the handshake, briefly, so that the listener fails too instead of waiting.
constexpr auto kWrongKeyTimeout = 1s;
constexpr std::string_view kUnexpected = "what listens there does not expect this connection";

// A hint for the error if this machine has the peer's address too. A BMC's link or a container bridge has the same
// address on every node.
std::string noteIfOwn(const Address& address) {
  for (const Interface& each : systemAddresses()) {
    if (address.loopback() || !each.address.sameHost(address)) continue;
    return concat(". This machine has that address too, on ", each.name,
                  "; if the peer is on another, leave that interface out with NCCL_SOCKET_IFNAME");
  }
  return {};
}

}  // namespace

Connector::Opening::~Opening() {
  if (written == 0) abandon(std::move(socket));
}

Connector::Connector(const Endpoint& endpoint, const Handle& handle, Binding binding, unsigned sockets,
                     Listening listening)
    : endpoint_(endpoint),
      handle_(handle),
      binding_(std::move(binding)),
      sockets_(sockets),
      hello_(endpoint.hello(binding_, sockets)),
      listening_(listening),
      sameKey_(handle.key == endpoint.key.fingerprint()),
      stepTimer_(std::min<Milliseconds>(stepLimit(endpoint.settings.timeout),
                                        sameKey_ ? Milliseconds::max() : kWrongKeyTimeout)),
      lateListener_(backOffAfter(endpoint.settings.timeout)),
      unanswered_(endpoint.settings.timeout * 3 / 4),
      probesMissed_(Socket::probeInterval(endpoint.settings.timeout) * 5 / 2),
      machineLost_(stepLimit(endpoint.settings.timeout) + 2 * Socket::probeInterval(endpoint.settings.timeout)) {
  const std::vector<Address> places = onEachLink(handle_.address);
  if (places.size() > 1) {
    // Under NCCL any accepted connection will do, since a frozen peer's kernel accepts but a probe gets no answer.
    links_.emplace(endpoint_.underNccl ? std::nullopt : std::optional(handle_.listener), endpoint_.settings.timeout)
        .add(handle_.address);
  } else {
    handle_.address = places[0];
  }
}

std::optional<Session> Connector::poll() {
  try {
    std::optional<Session> session = advance();
    if (!session && !verbs_ && (stepTimer_.expired() || (waitingOn_ && machineLost_.expired()))) onStepTimeout();
    return session;
  } catch (const Error& error) {
    const Error cause = sameKey_ ? error : keyMismatch();
    const bool neverMet = cause.kind() == Error::kRemote && !keys_;
    throw Error(cause.kind(), "cannot connect to ", handle_.address.text(), ": ", cause.what(),
                neverMet ? noteIfOwn(handle_.address) : "");
  }
}

void Connector::onStepTimeout() {
  const Milliseconds timeout = endpoint_.settings.timeout;
  if (obstacle_ == kUnexpected && !lateListener_.expired() && peerRankIsUp()) return;
  // The peer may be frozen only if it has neither sent part of a reply nor hung up.
  const bool mute = control_ && control_->socket && control_->written > 0 && replyBytes_ == 0 && hangUps_ == 0;
  if (!mute || machineLost_.expired()) {
    throw Error(Error::kRemote, "unreachable for ", describeTimeout(timeout), ": ",
                links_ ? links_->obstacles() : obstacle_,
                "; check NCCL_SOCKET_IFNAME and any firewall (HUSHRING_PORTS)");
  }
  if (!endpoint_.underNccl) {
    throw Error(Error::kRemote, "unreachable for ", describeTimeout(timeout),
                ": the port accepted a connection and nothing answers on it; the peer may be frozen or cut off");
  }
  waitingOn_ = true;
  stepTimer_ = AwakeTimer(stepLimit(endpoint_.settings.timeout));
  if (!probesMissed_.expired() && !redialling_ && !std::exchange(warned_, true)) {
    logWarning("the peer at ", handle_.address.text(), " has not answered a handshake for ", describeTimeout(timeout),
               "; still waiting while its machine answers, since it may only be frozen");
  }
}

// Probes whether the peer's rank is up, and returns true also while the probe is under way. A rank that is up without
// its listener may be waiting for its member table, which TCP's back-off can delay.
bool Connector::peerRankIsUp() {
  if (!rankProbe_) rankProbe_.emplace(handle_.listener, endpoint_.settings.timeout).add(handle_.address);
  if (!rankProbe_->poll()) return !rankProbe_->exhausted();
  rankProbe_.reset();
  stepTimer_ = AwakeTimer(redialPeriod(endpoint_.settings.timeout) / 2);
  return true;
}

Error Connector::keyMismatch() const {
  return {Error::kUsage,
          "the keys differ: the peer's has fingerprint ",
          hex(handle_.key),
          " and ours ",
          hex(endpoint_.key.fingerprint()),
          "; every rank needs the same key"};
}

Connector::Opening& Connector::control() {
  if (!control_) throw Error(Error::kInternal, "no handshake is under way");
  return *control_;
}

std::optional<Session> Connector::advance() {
  if (!joining_ && !(findLink() && shakeHands())) return std::nullopt;
  if (!keys_) throw Error(Error::kInternal, "no handshake is under way");
  const SessionKeys& keys = *keys_;
  if (!joining_) beginJoining(keys);
  if (keys.overVerbs()) return tryVerbs(keys);
  if (survey_) {
    const std::optional<std::vector<Address>> addresses = survey_->poll();
    if (!addresses) return std::nullopt;
    survey_.reset();
    beginJoins(keys, *addresses);
  }
  bool joined = deliver(control());
  for (Opening& join : joins_) joined &= deliver(join);
  if (!joined) return std::nullopt;
  if (keys.overFabric()) return keys.establish(std::move(control().socket), std::move(fabricSockets_));
  for (auto data = data_.begin(); Opening& join : joins_) (data++)->stream = std::move(join.socket);
  return keys.establish(std::move(control().socket), std::move(data_));
}

bool Connector::findLink() {
  if (!links_) return true;
  const std::optional<Address> found = links_->poll();
  if (!found) return false;
  handle_.address = *found;
  links_.reset();
  return true;
}

bool Connector::shakeHands() {
  if (!control_) {
    control_.emplace(handle_.address, endpoint_.settings.timeout);
    beginHandshake();
  }
  if (!deliver(control())) return false;
  if (!sameKey_) throw keyMismatch();
  if (!keys_ && readReply()) deriveKeys();
  if (keys_ && readRoutes(*keys_)) return true;
  beginAgainIfStalled();
  return false;
}

Bytes Connector::prepare(Opening& opening, uint8_t socket, size_t bodyBytes) const {
  opening.bytes.assign(Preamble::kBytes + bodyBytes, 0);
  opening.written = 0;
  Preamble{handle_.listener, socket}.encode(opening.bytes);
  return Bytes(opening.bytes).subspan(Preamble::kBytes);
}

void Connector::beginHandshake() {
  control().socket.reset();
  keys_.reset();
  replyBytes_ = routeBytes_ = 0;
  redialling_ = false;
  noise_.emplace(binding_.handshake(Role::kInitiator, endpoint_.key, handle_.listener))
      .write(hello_.encode(), prepare(control(), 0, kHandshakeMessageBytes));
}

// Redials, because TCP would retransmit a handshake lost in an outage only after its back-off, and a new socket has
// none. The listener accepts whichever attempt joins its data sockets first. A frozen peer is not redialled repeatedly,
// which would fill its accept queue.
void Connector::beginAgainIfStalled() {
  if (!control().socket) return;
  const uint32_t segments = control().socket->segmentsReceived().value_or(segments_);
  if (std::exchange(segments_, segments) != segments) {
    probesMissed_.restart();
    machineLost_.restart();
  }
  const bool lost = machineLost_.expired(), cutOff = probesMissed_.expired() || lost;
  redialling_ = redialling_ || (cutOff && segments > 0) || (replyBytes_ == 0 && !redialled_ && unanswered_.expired());
  std::unique_ptr<Socket> fresh = redialling_ ? control().dialer.poll() : nullptr;
  control().dialer.takeFailure();  // the first socket will tell if the peer has gone
  if (!fresh) return;
  superseded_ = std::move(control().socket);
  beginHandshake();
  redialled_ = true;
  control().socket = std::move(fresh);
  deliver(control());
}

bool Connector::deliver(Opening& opening) {
  if (opening.written == opening.bytes.size()) return true;
  const Address& address = opening.dialer.address();
  const bool onRail = !address.sameHost(handle_.address);
  const auto note = [&](const std::string& what) {
    obstacle_ = onRail ? concat(what, " on its rail at ", address.text()) : what;
  };
  if (!opening.socket) {
    opening.socket = opening.dialer.poll();
    const int failure = opening.dialer.takeFailure();
    if (failure != 0 || (onRail && !opening.socket)) note(failure ? describeErrno(failure) : "no answer");
    // The listener was up before its handle went out, so waiting will not help.
    if (failure == ECONNREFUSED && listening_ == Listening::kAlready) {
      throw Error(Error::kRemote, obstacle_, ": nothing listens there any more, or a firewall rejects the port");
    }
    if (!opening.socket) return false;
  }
  // An overloaded listener drops a socket that is slow to send. Check first, since a Join has no reply to show that.
  const bool isControl = &opening == &control();
  if (opening.written == 0 && !(joining_ && isControl) && opening.socket->hungUp()) {
    note(describeErrno(ECONNRESET));
    opening.socket.reset();
    return false;
  }
  if (isControl && !joining_) {
    opening.socket->keepAlive(endpoint_.settings.timeout);
    segments_ = 0;
    unanswered_.restart();
  }
  opening.written += opening.socket->write(ConstBytes(opening.bytes).subspan(opening.written));
  return opening.written == opening.bytes.size();
}

bool Connector::readReply() {
  try {
    replyBytes_ += control().socket->read(Bytes(reply_).subspan(replyBytes_));
  } catch (const Error& error) {
    if (replyBytes_ > 0 || (++hangUps_ == kMaxHangUps && listening_ == Listening::kAlready)) {
      throw Error(Error::kRemote, "the peer hung up during the handshake: ", error.what(),
                  replyBytes_ == 0 ? noteOnHangUp() : "");
    }
    obstacle_ = concat("it hung up during the handshake: ", error.what(), noteOnHangUp());
    beginHandshake();
  }
  if (replyBytes_ == 0) return false;
  if (std::exchange(waitingOn_, false)) stepTimer_ = AwakeTimer(stepLimit(endpoint_.settings.timeout));
  switch (static_cast<Verdict>(reply_[0])) {
    case Verdict::kContinue:
      obstacle_ = "no answer";  // the listener has come, whatever an earlier attempt met
      return replyBytes_ == reply_.size();
    case Verdict::kUnknownListener:
      if (listening_ == Listening::kLate) {
        obstacle_ = kUnexpected;
        beginHandshake();
        return false;
      }
      throw Error(Error::kRemote, "the peer does not know the handle: it is stale, or has been used");
    case Verdict::kBadHandshake:
      throw Error(Error::kAuthentication,
                  "the peer refused the handshake: the handle is another communicator's, or bytes were changed");
    case Verdict::kOtherVersion:
      if (replyBytes_ < sizeof(VersionAnswer::Encoded)) return false;
      throw Error(Error::kUsage, VersionAnswer::explain(reply_));
  }
  throw Error(Error::kRemote, "what listens there is not Hushring");
}

void Connector::deriveKeys() {
  if (!noise_) throw Error(Error::kInternal, "no handshake is under way");
  Hello::Encoded hello;
  try {
    noise_->read(ConstBytes(reply_).subspan(1), hello);
  } catch (const Error&) {
    count(Counter::kAuthFailures);
    throw;
  }
  const Hello peer = Hello::decode(hello);
  const SessionKeys& keys = keys_.emplace(endpoint_, Role::kInitiator, noise_->split(), hello_, peer);
  noise_.reset();
  keys.requireAgreement();
  if (peer.sockets != sockets_) {
    throw Error(Error::kRemote, "the peer expects ", +peer.sockets, " sockets, and we asked for ", sockets_);
  }
}

bool Connector::readRoutes(const SessionKeys& keys) {
  if (!keys.routed()) return true;
  routes_.resize(keys.routeCount() * kRouteBytes);
  try {
    routeBytes_ += control().socket->read(Bytes(routes_).subspan(routeBytes_));
  } catch (const Error& error) {
    throw Error(Error::kRemote, "the peer hung up during the handshake: ", error.what());
  }
  return routeBytes_ == routes_.size();
}

void Connector::openFabricSockets(const SessionKeys& keys, const Routes& routes) {
  Routes ours;
  try {
    for (unsigned i = 0; i < sockets_; ++i) {
      FabricSocket& fabricSocket = *fabricSockets_.emplace_back(endpoint_.rails->open(i % keys.rails(), true));
      fabricSocket.meet(routes[i]);
      ours.push_back(fabricSocket.address());
    }
  } catch (const Error& error) {
    control().socket->write(ConstBytes(keys.sealRefusal(error)));
    throw;
  }
  control().bytes = keys.sealRoutes(ours);
  control().written = 0;
}

std::optional<Session> Connector::tryVerbs(const SessionKeys& keys) {
  using enum VerbsAttempt::Outcome;
  VerbsAttempt& attempt =
      verbs_ ? *verbs_ : verbs_.emplace(endpoint_, keys, *control().socket, std::exchange(routes_, {}), triedNics_);
  const VerbsAttempt::Outcome outcome = attempt.poll();
  if (outcome == kPending) return std::nullopt;
  if (outcome == kConnected) return keys.establish(std::move(control().socket), attempt.take());
  if (outcome == kUseTcp) hello_.transports = kTcp;
  verbs_.reset();
  joining_ = false;
  stepTimer_ = AwakeTimer(stepLimit(endpoint_.settings.timeout));
  superseded_ = std::move(control().socket);
  beginHandshake();
  return std::nullopt;
}

void Connector::beginJoining(const SessionKeys& keys) {
  joining_ = true;
  stepTimer_ = AwakeTimer(stepLimit(endpoint_.settings.timeout));
  superseded_.reset();
  obstacle_ = "no answer";
  if (keys.overVerbs()) return;
  const Routes routes = keys.openRoutes(routes_);
  if (keys.overFabric()) return openFabricSockets(keys, routes);
  if (routes.empty()) return beginJoins(keys, std::vector(sockets_, handle_.address));
  std::vector<Address> offered;
  for (const auto& route : routes) offered.push_back(decodeRoute(route));
  survey_.emplace(endpoint_, handle_, std::move(offered));
}

void Connector::beginJoins(const SessionKeys& keys, const std::vector<Address>& addresses) {
  for (unsigned socket = 1; socket <= sockets_; ++socket) {
    Writer body(prepare(joins_.emplace_back(addresses[socket - 1], endpoint_.settings.timeout), socket, kJoinBytes));
    body.bytes(keys.handshakeHash());
    data_.push_back({nullptr, keys.dataHeaders(socket)});
    data_.back().headers.seal({.kind = RecordKind::kJoin}, body.rest());
  }
}

}  // namespace hushring
