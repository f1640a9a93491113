// What a handshake leaves behind: a connection's sockets, and the keys of each of its streams.
#pragma once

#include <vector>

#include "net/connection/control.h"
#include "net/connection/rails.h"
#include "net/connection/wire.h"

namespace hushring {

struct PeerTraffic;

// What all of a process's connections share.
struct Endpoint {
  const Settings& settings;
  const JobKey& key;
  Reactor& reactor;
  bool quiet = false;            // see Control::keepQuiet
  const Rails* rails = nullptr;  // without them, TCP at the listener's address
  bool underNccl = false;        // a frozen peer whose machine answers is waited for
  const void* owner = nullptr;   // see Lingering::await

  Hello hello(const Binding& binding, unsigned sockets) const;
};

struct DataSocket {
  std::shared_ptr<Stream> stream;  // the control keeps a socket open until its bytes have arrived
  HeaderStream headers;
};

// Over verbs it takes the place of all data sockets. Headers flow from the sender, and credits from the receiver.
struct VerbsSocket {
  std::unique_ptr<QueuePairs> queuePairs;
  HeaderStream out, in;
};

// Payload flows one way, from the side that connected to the side that listened.
struct Session {
  Control::Handle control;
  std::vector<DataSocket> sockets;
  KeyRatchet payloadKeys;
  uint64_t rekeyBytes;
  PeerTraffic* peer;
  std::unique_ptr<VerbsSocket> verbs;
};

// Derives every stream's keys from a finished handshake, each under its own label.
class SessionKeys {
 public:
  SessionKeys(const Endpoint& endpoint, Role role, NoiseKeys keys, Hello own, Hello peer);

  const Digest& handshakeHash() const { return keys_.handshakeHash; }
  const Hello& peer() const { return peer_; }

  // Throws, naming both values, unless the peer's settings agree with ours.
  void requireAgreement() const;

  // These follow from both hellos, once they agree.
  bool overFabric() const { return (own_.transports & peer_.transports) > kTcp; }
  bool overVerbs() const { return own_.transports & peer_.transports & kVerbs; }
  bool canFallBack() const { return own_.transports & peer_.transports & kTcp; }
  unsigned rails() const { return std::min(own_.rails, peer_.rails); }
  // Whether the responder sends routes. The initiator does only over a fabric.
  bool routed() const { return overFabric() || rails() > 1; }
  size_t routeCount() const { return overVerbs() ? 1 : own_.sockets; }

  // Each end seals once, or its nonces would repeat. A refusal tells the peer why there are no routes.
  std::vector<uint8_t> sealRoutes(const Routes& routes) const;
  std::vector<uint8_t> sealRefusal(const Error& cause) const;
  // Throws for a refusal.
  Routes openRoutes(Bytes sealed) const;
  // The same for the one record that each end sends about a trial over verbs, which has a route's form.
  std::vector<uint8_t> sealTrialRecord(const std::vector<uint8_t>& text) const;
  std::vector<uint8_t> sealTrialRefusal(const Error& cause) const;
  std::vector<uint8_t> openTrialRecord(Bytes sealed) const;

  // Data sockets count from 1. A stream is made once, or its nonces would repeat.
  HeaderStream dataHeaders(unsigned socket) const;
  Session establish(std::unique_ptr<Socket> control, std::vector<DataSocket> sockets) const;
  Session establish(std::unique_ptr<Socket> control, std::vector<std::unique_ptr<FabricSocket>> fabricSockets) const;
  Session establish(std::unique_ptr<Socket> control, std::unique_ptr<QueuePairs> queuePairs) const;

 private:
  HeaderStream headers(const Secret& root, std::string_view label) const;
  std::vector<uint8_t> seal(std::string_view label, RecordKind kind, const Routes& texts) const;
  Routes open(std::string_view label, Bytes sealed) const;

  Endpoint endpoint_;
  Role role_;
  NoiseKeys keys_;
  Hello own_, peer_;
};

}  // namespace hushring
