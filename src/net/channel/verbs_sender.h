// A sender over verbs. The receiver's credits say which buffers it has posted, so no record waits for a round trip.
#pragma once

#include "net/channel/sender.h"
#include "net/channel/verbs_link.h"

namespace hushring {

// A send is done when the receiver's NIC has acknowledged all of it.
class VerbsSender final : public Sender {
 public:
  VerbsSender(Session session, Workspace& workspace, const Profile& profile, const LinkCost& link);
  ~VerbsSender() override { close(); }

 private:
  // A buffer that the receiver has posted for a part of one message.
  struct Grant {
    uint64_t message;
    unsigned segments;
  };

  bool advance() override;
  bool stopDataLinks() noexcept override { return link_->stop(); }
  bool reachesDevice() const override { return link_->reachesDevice(); }
  void takeCredits();
  bool cutNext();
  bool transmit(Piece& piece);
  bool canUseGrant() const { return !grants_.empty() && bodiesSent_ - bodiesAcknowledged_ < QueuePairs::kWindow; }
  void useGrant(Bytes body);

  VerbsLink link_;
  Ring<Grant, QueuePairs::kWindow> grants_;
  uint64_t headsSent_ = 0, bodiesSent_ = 0, bodiesAcknowledged_ = 0;
  uint32_t headsTaken_ = 0;    // by the receiver, modulo 2^32
  uint64_t messagesSent_ = 0;  // those that need no further grant
  uint64_t bytesSent_ = 0;

  // How far the oldest piece in stage kForSocket has got.
  enum class Step { kNew, kCounted, kAnnounced } step_ = Step::kNew;
  unsigned segmentsSent_ = 0;
};

}  // namespace hushring
