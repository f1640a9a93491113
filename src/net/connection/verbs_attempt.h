// The initiator's part of a handshake over verbs, from the responder's route on: queue pairs, and their trial.
#pragma once

#include "base/awake_timer.h"
#include "net/connection/session.h"

namespace hushring {

// Never blocks. A queue pair cannot change its peer, so every further attempt takes a new handshake.
class VerbsAttempt {
 public:
  enum class Outcome { kPending, kConnected, kTryAnotherNic, kUseTcp };

  // `keys`, `control` and `triedNics` must outlive it. The last are the NICs of the connection's earlier attempts.
  VerbsAttempt(const Endpoint& endpoint, const SessionKeys& keys, Socket& control, std::vector<uint8_t> sealedRoute,
               std::set<size_t>& triedNics);

  // Throws if the handshake fails, or if verbs does and there is nothing else to try.
  Outcome poll();
  // After kConnected.
  std::unique_ptr<QueuePairs> take() { return std::move(queuePairs_); }

 private:
  enum class Step { kOpening, kAwaitingPeer, kInTrial, kDone };

  void open();
  std::vector<size_t> nicsToTry() const;
  QueuePairs::RailSet railsThatFailed(size_t nic) const;
  bool readReadiness();
  void startTrial();
  bool finishTrial();
  Outcome giveUp(const Error& cause);
  void write(ConstBytes record);

  const Endpoint& endpoint_;
  const Rails& rails_;
  const SessionKeys& keys_;
  Socket& control_;
  std::set<size_t>& triedNics_;

  Step step_ = Step::kOpening;
  std::vector<uint8_t> record_;  // the responder's route, and then its readiness
  size_t recordBytes_ = 0;
  uint32_t segments_ = 0;  // TCP segments received on the control socket
  AwakeTimer silence_, waiting_;
  bool warned_ = false;

  std::optional<size_t> peerNic_, nic_;
  std::unique_ptr<QueuePairs> queuePairs_;
  QueuePairs::RailSet skipped_ = 0;
  Milliseconds trialLimit_{};
  AwakeTimer trial_{Milliseconds()};
  bool firstRailPassed_ = false;
};

}  // namespace hushring
