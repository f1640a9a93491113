// The ways to move messages between the ends of a pair. Each has one connection for each direction, and polls.
#pragma once

#include <memory>

#include "net/transport/tcp/socket.h"
#include "probes/pair.h"

namespace hushring::perf {

// Message buffers, used in turn. All contenders share them, so all have the same footprint in the caches.
struct Slots {
  uint8_t* memory;
  size_t bytes, count;

  Bytes operator[](size_t message) const { return {memory + message % count * bytes, bytes}; }
};

class Contender {
 public:
  virtual ~Contender() = default;
  virtual void send(const Slots& slots, size_t messages) = 0;
  virtual void receive(const Slots& slots, size_t messages) = 0;
};

std::unique_ptr<Contender> plainTcp(const End& end, Findings& findings);
std::unique_ptr<Contender> tls(const End& end, Findings& findings);
std::unique_ptr<Contender> plugin(const End& end, Findings& findings);
std::unique_ptr<Contender> cApi(const End& end);

struct SocketPair {
  std::unique_ptr<Socket> out, in;
};
SocketPair connectSockets(const End& end);

}  // namespace hushring::perf
