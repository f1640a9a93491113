// Both ends of the handshake, from the preamble to joins and routes, for a job's key and for parties' keys.
#pragma once

#include <deque>
#include <set>

#include "base/nccl_abi.h"
#include "net/connection/listener_family.h"
#include "net/connection/liveness.h"
#include "security/fuzz/peer.h"

namespace hushring::fuzz::handshake {

struct Terms {
  explicit Terms(Input& input) : network(networkOver(input.below(kOverAny))) {
    if (input.flag()) settings.cipher = Cipher::kAes128Gcm;
    if (!input.flag()) return;
    peerKey = keyOf(1);
    ours.pinnedPeer = peerKey.publicKey();
    theirs.pinnedPeer = network.key().publicKey();
  }

  Endpoint endpoint() const { return {settings, network.key(), network.reactor(), false, &network.rails(0)}; }
  // What a session needs of the peer's hello.
  bool allow(const Hello::Encoded& hello, const Session& session) const {
    const Hello peer = Hello::decode(hello);
    return peer.cipher == settings.cipher && (peer.transports & network.rails(0).transport.accepted) &&
           peer.sockets == session.sockets.size() && session.sockets.size() <= kMaxSockets;
  }

  Network& network;
  Settings settings = baseSettings();
  JobKey peerKey = keyOf();
  Binding ours, theirs;
};

enum Move { kKnock, kJoin, kRoute, kReplay, kJunk, kHangUp, kWait, kMoves };

// Initiators and strangers, at the library's listener.
class Callers {
 public:
  Callers(Input& input, const Terms& terms) : input_(input), terms_(terms) {}

  bool run() {
    std::optional<Session> session;
    const bool failed = !accepts([&] {
      for (unsigned moves = 0; moves < 100 && !input_.empty() && !session; ++moves) {
        move(static_cast<Move>(input_.below(kMoves)));
        settle(terms_.network);
        session = listener_.poll();
      }
      if (session || patient_ || callers_.empty()) return;
      letTicksPass(terms_.network, 8 * (outageLimit(kTimeout) / kTimeout + 2));
      session = listener_.poll();
    });
    require(session || failed || patient_ || callers_.empty(), "a handshake that stalls ends in an error");
    const auto proved = [&](const Caller& caller) {
      return std::max(caller.joins.size(), caller.routed) >= session->sockets.size() &&
             terms_.allow(caller.hello, *session);
    };
    require(!session || std::ranges::any_of(callers_, proved), "only a peer that has proved its keys is accepted");
    return session.has_value();
  }

 private:
  struct Caller {
    Line line;
    Hello::Encoded hello;
    NoiseKeys keys;
    Sealer routes;
    std::set<unsigned> joins;  // the data sockets that it has joined
    size_t routed = 0;         // or how many it has routed
  };

  void move(Move which) {
    if (which == kKnock) return knock();
    if (which == kReplay || which == kJunk) return call(handle_.address, which == kJunk ? input_.text() : opening_);
    if (which == kWait) return letTicksPass(terms_.network, input_.below(10));
    if (callers_.empty()) return;
    Caller& caller = callers_[input_.below(callers_.size())];
    if (which == kJoin) return join(caller);
    if (which == kHangUp) return caller.line.socket.reset();
    Buffer route;
    const bool right = caller.routes.route(input_, route);
    if (!input_.damage(route) && right) ++caller.routed;
    caller.line.send(route);
  }

  void call(const Address& address, ConstBytes bytes) { lines_.emplace_back(Line::to(address)).send(bytes); }

  void knock() {
    const auto hello = input_.array<Hello::Encoded>();
    NoiseHandshake noise = terms_.theirs.handshake(Role::kInitiator, terms_.peerKey, handle_.listener);
    opening_ = openingOf(noise, handle_.listener, hello);
    const bool damaged = input_.damage(opening_);
    Line line = Line::to(handle_.address);
    line.send(opening_);
    settle(terms_.network);
    line.pump();
    if (line.heard.size() <= kHandshakeMessageBytes) return lines_.push_back(std::move(line));
    require(!damaged, "a changed handshake gets no answer");
    Hello::Encoded reply;
    noise.read(ConstBytes(line.take(1 + kHandshakeMessageBytes)).subspan(1), reply);
    const NoiseKeys keys = noise.split();
    callers_.push_back({std::move(line), hello, keys, {keys.fromInitiator, "hushring routes", terms_.settings.cipher}});
  }

  void join(Caller& caller) {
    const uint8_t number = input_.byte();
    const Address& address = input_.flag() ? secondRail_->address() : handle_.address;
    const Fields fields = Fields{RecordKind::kJoin}.bent(input_);
    Buffer bytes(Preamble::kBytes);
    Preamble{handle_.listener, number}.encode(bytes);
    append(bytes, caller.keys.handshakeHash);
    append(
        bytes,
        Sealer(caller.keys.fromInitiator, concat("hushring headers ", +number), terms_.settings.cipher).record(fields));
    if (!input_.damage(bytes) && fields.is(RecordKind::kJoin)) caller.joins.insert(number);
    call(address, bytes);
  }

  Input& input_;
  const Terms& terms_;
  const bool patient_ = input_.flag();  // as a group's listeners are
  const std::shared_ptr<Acceptor> secondRail_ = terms_.network.acceptor(kSecondRail);
  ListenerFamily family_{terms_.endpoint(), terms_.network.acceptor(kLoopback), {}, [this](Route route) {
                           return route.peer < 3 ? std::optional(terms_.ours) : std::nullopt;
                         }};
  Listener single_{terms_.endpoint(), terms_.network.acceptor(kLoopback), terms_.ours};
  Listener& listener_ = patient_ ? family_.listener({}) : single_;
  const Handle handle_ = listener_.handle();
  Buffer opening_;
  std::deque<Caller> callers_;
  std::deque<Line> lines_;
};

// A responder, for the library's connector.
inline bool respond(Input& input, const Terms& terms) {
  const unsigned sockets = 1 + input.below(kMaxSockets);
  ListeningSocket port(kWellKnown, {kWellKnown.port, kWellKnown.port});
  const Handle handle{kWellKnown, {1}, terms.network.key().fingerprint()};
  Connector connector(terms.endpoint(), handle, terms.ours, sockets, static_cast<Connector::Listening>(input.flag()));

  Line line;
  Hello::Encoded hello{};
  bool authentic = false;
  WhileWaiting waiting([&] {
    if (input.empty()) return;
    if (std::unique_ptr<Socket> socket = port.accept()) line = {std::move(socket)};
    line.pump();
    if (line.heard.size() != kOpeningBytes) return;
    NoiseHandshake noise = terms.theirs.handshake(Role::kResponder, terms.peerKey, handle.listener);
    hello = input.array<Hello::Encoded>();
    Buffer reply = replyTo(line, noise, hello);
    authentic = !input.damage(reply);
    Sealer routes(noise.split().fromResponder, "hushring routes", terms.settings.cipher);
    for (unsigned count = input.below(kMaxSockets + 1); count > 0; --count) routes.route(input, reply);
    line.send(reply);
    if (input.flag()) line = {};
  });
  return accepts([&] {
    std::optional<Session> session;
    while (!(session = connector.poll())) waiting.wait();
    require(authentic && terms.allow(hello, *session) && session->sockets.size() == sockets,
            "only an authentic reply that agrees makes a connection");
  });
}

inline bool run(Input& input) {
  const bool listens = input.flag();
  const Terms terms(input);
  return listens ? Callers(input, terms).run() : respond(input, terms);
}

inline std::vector<Buffer> seeds() {
  constexpr uint8_t kSockets = 2;
  std::vector<Buffer> all;
  for (const unsigned over : {kOverTcp, kOverUcx, kOverPlugin}) {
    for (const unsigned parties : {0, 1}) {
      const auto hello =
          Hello{Cipher::kAes256Gcm, kSockets, kTimeout, "node7", static_cast<Transports>(1 << over), 2}.encode();
      const Buffer routes[] = {encodeRoute(kWellKnown), Buffer(24, 1), Buffer(nccl::kHandleBytes, 1)};
      Seed caller =
          Seed().bytes({1, over, 0, parties, parties, kKnock}).raw(hello).undamaged().bytes({kReplay, kWait, 1});
      Seed responder = Seed().bytes({0, over, 0, parties, kSockets - 1, 0}).raw(hello).undamaged().bytes({kSockets});
      for (unsigned socket = 1; socket <= kSockets; ++socket) {
        over == kOverTcp ? caller.bytes({kJoin, 0, socket, socket - 1})
                         : caller.bytes({kRoute, 0}).text(over == kOverUcx ? routes[over] : Buffer());
        caller.unbent(kHeaderFieldBytes).undamaged();
        responder.text(routes[over]).unbent(kHeaderFieldBytes);
      }
      all.insert(all.end(), {caller, responder});
    }
  }
  return all;
}

}  // namespace hushring::fuzz::handshake
