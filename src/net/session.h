// What a handshake leaves behind: a connection's sockets, and the keys of each of its streams.
#pragma once

#include <vector>

#include "net/control.h"
#include "net/wire.h"

namespace hushring {

// What all of a process's connections share.
struct Endpoint {
  const Settings& settings;
  const JobKey& key;
  Reactor& reactor;
  bool quiet = false;  // see Control::keepQuiet
};

struct DataSocket {
  std::unique_ptr<Stream> stream;
  HeaderStream headers;
};

// Payload flows one way, from the side that connected to the side that listened.
struct Session {
  std::unique_ptr<Control> control;
  std::vector<DataSocket> sockets;
  KeyRatchet payloadKeys;
  uint64_t rekeyBytes;
};

// Derives every stream's keys from a finished handshake, each under its own label.
class SessionKeys {
 public:
  SessionKeys(const Endpoint& endpoint, Role role, NoiseKeys keys, Hello peer);

  const Digest& handshakeHash() const { return keys_.handshakeHash; }
  const Hello& peer() const { return peer_; }

  // Throws, naming both values, unless the peer's settings agree with ours.
  void requireAgreement() const;

  // Data sockets count from 1. A stream is made once, or its nonces would repeat.
  HeaderStream dataHeaders(unsigned socket) const;
  Session establish(std::unique_ptr<Socket> control, std::vector<DataSocket> sockets) const;

 private:
  HeaderStream headers(const Secret& root, std::string_view label) const;

  Endpoint endpoint_;
  Role role_;
  NoiseKeys keys_;
  Hello peer_;
};

}  // namespace hushring
