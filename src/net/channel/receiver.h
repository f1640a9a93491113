// The receiving end of a channel: read, open, publish.
#pragma once

#include <deque>

#include "net/channel/channel.h"
#include "net/channel/data_link.h"

namespace hushring {

// It reads only for receives that are posted, so an early message waits in the sockets and holds no staging.
class Receiver final : public Channel {
 public:
  Receiver(Session session, Workspace& workspace, const Profile& profile, const LinkCost& link);
  ~Receiver() override { close(); }

  // From now on a message with the wrong tag blocks the channel instead of failing it, so that the owner can report a
  // more precise error.
  void blockOnWrongTag() { blockOnWrongTag_ = true; }

 private:
  bool advance() override;
  bool stopDataLinks() noexcept override;
  template <class Attempt>
  bool read(size_t piecesBefore, Attempt attempt);
  bool cutNext();
  void accept(const Header& header, Request& request);
  void watchForLoss();
  void noteProgress(uint64_t received);

  std::deque<ReceiveLink> links_;
  size_t currentLink_ = 0;        // where the current record is, or the next
  std::optional<Header> record_;  // with what is left of it
  unsigned busyLinks_ = 0;        // a bit for each
  bool starved_ = false;          // this pass wanted bytes that have not come

  bool blockOnWrongTag_ = false, blocked_ = false;

  uint64_t records_ = 0, lastProgress_ = 0;
  std::optional<Milliseconds> lastOwed_;  // by the control's clock
  Stall loss_;
  uint64_t lastReceived_ = 0;
  std::chrono::steady_clock::time_point progressedAt_ = std::chrono::steady_clock::now() - control_->age();
  std::chrono::steady_clock::time_point windowProbedBy_;
};

}  // namespace hushring
