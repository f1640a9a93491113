// The connecting side of the handshake.
#pragma once

#include "base/trace.h"
#include "net/session.h"

namespace hushring {

// Never blocks: its owner polls until there is a session or an error, which comes within the time-out.
class Connector {
 public:
  // With kLate the listener may not exist yet, so a refusal is tried again.
  enum class Listening { kAlready, kLate };

  Connector(const Endpoint& endpoint, const Handle& handle, Binding binding, unsigned sockets,
            Listening listening = Listening::kAlready);

  std::optional<Session> poll();

 private:
  using Clock = std::chrono::steady_clock;

  // A socket on its way up, and the first bytes to write to it.
  struct Opening {
    Address address;
    std::unique_ptr<Socket> socket;
    std::vector<uint8_t> bytes;
    size_t written = 0;
    Clock::time_point notBefore;
  };

  std::optional<Session> advance();
  void beginHandshake();
  bool deliver(Opening& opening);
  bool readReply();
  void deriveKeys();
  bool readRoutes(const SessionKeys& keys);
  void beginJoins(const SessionKeys& keys, const Routes& routes);
  void openConduits(const SessionKeys& keys, const Routes& routes);
  Clock::time_point retryTime();
  Opening opening(const Address& address, uint8_t socket, size_t bodyBytes) const;
  Error keyMismatch() const;

  Endpoint endpoint_;
  Handle handle_;
  Binding binding_;
  unsigned sockets_;
  Hello hello_;
  Listening listening_;
  bool sameKey_;
  Clock::duration patience_;
  Clock::time_point lastPoll_ = Clock::now();
  TraceRange trace_{"handshake"};
  std::string obstacle_ = "no answer";
  unsigned hangUps_ = 0;
  Milliseconds retryDelay_{1};

  Opening control_;
  std::optional<NoiseHandshake> noise_;
  std::array<uint8_t, 1 + kHandshakeMessageBytes> reply_{};
  size_t replyBytes_ = 0;

  std::optional<SessionKeys> keys_;
  std::vector<uint8_t> routes_;
  size_t routeBytes_ = 0;
  bool joining_ = false;
  std::vector<Opening> joins_;
  std::vector<DataSocket> data_;
  std::vector<std::unique_ptr<Conduit>> conduits_;
};

}  // namespace hushring
