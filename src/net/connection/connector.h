// The connecting side of the handshake.
#pragma once

#include "base/trace.h"
#include "net/connection/rail_survey.h"
#include "net/connection/verbs_attempt.h"

namespace hushring {

// Never blocks: its owner polls until there is a session or an error. Each of its two steps, the handshake and the
// joining of the data sockets, outlasts an outage of up to the time-out, and fails soon after. Under NCCL it waits
// on while the peer's machine answers and its process does not.
class Connector {
 public:
  // With kLate the listener may not exist yet, so a refusal is tried again.
  enum class Listening { kAlready, kLate };

  Connector(const Endpoint& endpoint, const Handle& handle, Binding binding, unsigned sockets,
            Listening listening = Listening::kAlready);
  Connector(const Connector&) = delete;

  std::optional<Session> poll();

 private:
  // A socket on its way up, and the first bytes to write to it.
  struct Opening {
    Opening(const Address& address, Milliseconds timeout) : dialer(address, timeout) {}
    ~Opening();

    Dialer dialer;
    std::unique_ptr<Socket> socket;
    std::vector<uint8_t> bytes;
    size_t written = 0;
  };

  Opening& control();
  std::optional<Session> advance();
  bool findLink();
  bool shakeHands();
  void beginHandshake();
  void beginAgainIfStalled();
  bool deliver(Opening& opening);
  bool readReply();
  void deriveKeys();
  bool readRoutes(const SessionKeys& keys);
  void beginJoining(const SessionKeys& keys);
  void beginJoins(const SessionKeys& keys, const std::vector<Address>& addresses);
  void openFabricSockets(const SessionKeys& keys, const Routes& routes);
  std::optional<Session> tryVerbs(const SessionKeys& keys);
  void onStepTimeout();
  bool peerRankIsUp();
  Bytes prepare(Opening& opening, uint8_t socket, size_t bodyBytes) const;
  Error keyMismatch() const;

  Endpoint endpoint_;
  Handle handle_;
  Binding binding_;
  unsigned sockets_;
  Hello hello_;
  Listening listening_;
  bool sameKey_;
  AwakeTimer stepTimer_, lateListener_;  // lateListener_ runs once stepTimer_ has expired
  TraceRange trace_{"handshake"};
  std::string obstacle_ = "no answer";
  unsigned hangUps_ = 0;
  bool waitingOn_ = false, warned_ = false;  // for a frozen peer

  std::optional<Search> links_;      // for a link-local address, until it is known which link it is on
  std::optional<Search> rankProbe_;  // probes for the rank whose listener is late
  std::optional<Opening> control_;
  AwakeTimer unanswered_;
  uint32_t segments_ = 0;                  // TCP segments received on the control socket
  AwakeTimer probesMissed_, machineLost_;  // both since that number last grew
  bool redialling_ = false, redialled_ = false;
  std::unique_ptr<Socket> superseded_;  // kept open, or the listener might give up before the next attempt reaches it
  std::optional<NoiseHandshake> noise_;
  std::array<uint8_t, 1 + kHandshakeMessageBytes> reply_{};
  size_t replyBytes_ = 0;

  std::optional<SessionKeys> keys_;
  std::vector<uint8_t> routes_;
  size_t routeBytes_ = 0;
  bool joining_ = false;
  std::optional<RailSurvey> survey_;
  std::list<Opening> joins_;
  std::vector<DataSocket> data_;
  std::vector<std::unique_ptr<FabricSocket>> fabricSockets_;
  std::set<size_t> triedNics_;
  std::optional<VerbsAttempt> verbs_;  // it keeps its own time
};

}  // namespace hushring
