// Waiting on bare sockets. They carry only what is public: handles, timings and filler.
#pragma once

#include <chrono>

#include "base/text.h"
#include "net/transport/tcp/socket.h"

namespace hushring::tuning {

using Timeout = std::chrono::milliseconds;

// Tries again while it is refused, since the listener may start later.
std::unique_ptr<Socket> connectWithin(const Address& address, Timeout timeout);

// A numeric address is returned as it is. For a name, waits until one of its addresses accepts a connection, and
// returns that one.
Address locate(const HostAndPort& where, Timeout timeout);

// These sleep while they wait, and throw if nothing moves within the time-out. A negative one never ends.
void writeFully(Socket& socket, ConstBytes bytes, Timeout timeout);
void readFully(Socket& socket, Bytes bytes, Timeout timeout);

// Accepts connections whose first bytes are a prefix and a number. Strangers are dropped, and hold up nobody.
class PlainAcceptor {
 public:
  struct Accepted {
    std::unique_ptr<Socket> socket;
    uint64_t number = 0;
  };

  PlainAcceptor(ListeningSocket listening, ConstBytes prefix);
  static void sendGreeting(Socket& socket, ConstBytes prefix, uint64_t number, Timeout timeout);

  // Returns nothing if no valid greeting arrives within the time-out.
  std::optional<Accepted> admit(Timeout timeout);

 private:
  struct Caller {
    std::unique_ptr<Socket> socket;
    std::vector<uint8_t> greeting;
    size_t received = 0;
  };

  ListeningSocket listening_;
  std::vector<uint8_t> prefix_;
  std::vector<Caller> callers_;
};

}  // namespace hushring::tuning
