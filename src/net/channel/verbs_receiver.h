// A receiver over verbs. It posts staging slots for a receive before the message's size is known, and tells the sender.
#pragma once

#include "net/channel/receiver.h"
#include "net/channel/verbs_link.h"

namespace hushring {

class VerbsReceiver final : public Receiver {
 public:
  VerbsReceiver(Session session, Workspace& workspace, const Profile& profile, const LinkCost& link);
  ~VerbsReceiver() override { close(); }

 private:
  // Slots that are posted for a part of one message. They are the NIC's until the sender has sent something to them.
  struct Grant {
    uint64_t message;
    Slots slots;
  };

  bool advance() override;
  bool stopDataLinks() noexcept override;
  bool reachesDevice() const override { return link_->reachesDevice(); }

  bool cutNext();
  bool readHeader(Request& request);
  Piece* cutFromHead(const Request& request);
  Piece* cutFromBody(const Request& request);
  void popHead();
  void dropReturnedGrants();
  void noteReceived(size_t bytes);

  void planFrom(uint64_t message);
  void grantAhead();
  Slots slotsForGrant(const Region& region, unsigned segments, bool announced);
  void sendCredit(uint64_t message, unsigned segments);

  VerbsLink link_;
  Ring<Grant, QueuePairs::kWindow> grants_;
  uint32_t headsTaken_ = 0, headsReported_ = 0;       // modulo 2^32
  uint64_t plannedMessage_ = 0, plannedSegment_ = 0;  // where the next grant begins
  std::optional<uint64_t> underfilled_;               // the last message that left a part of a grant unused
  uint64_t received_ = 0;
  bool starved_ = false;
};

}  // namespace hushring
