// The receiving end of a channel: read, open, publish. A subclass does the reading.
#pragma once

#include "net/channel/channel.h"

namespace hushring {

// It reads only for receives that are posted, so an early message waits in the transport and holds no staging.
class Receiver : public Channel {
 public:
  // From now on a message with the wrong tag blocks the channel instead of failing it, so that the owner can report a
  // more precise error.
  void blockOnWrongTag() { blockOnWrongTag_ = true; }

 protected:
  Receiver(Session& session, Workspace& workspace, const Profile& profile, const LinkCost& link);

  // The receive that the next piece is for, unless the channel is blocked.
  Request* nextReceive() { return blocked_ ? nullptr : current(); }
  // Checks an opened header against that receive, and makes it the current record. False if it blocks the channel.
  [[nodiscard]] bool beginRecord(const Header& header, Request& request);
  bool inRecord() const { return inRecord_; }
  // What is left of the current record.
  unsigned recordSegments() const { return record_.segments; }
  // Moves to the record's payload key. False while the one before the last is still in use.
  [[nodiscard]] bool prepareKey(const Request& request);
  // Takes a new piece off the current record, and returns whether that ends the record.
  bool advanceRecord(const Piece& piece);
  // For the end of each pass. `received` counts the bytes of records, as the sender does, and `starved` is whether the
  // pass wanted bytes that have not come.
  void watchForLoss(uint64_t received, bool starved);

 private:
  void noteProgress(uint64_t received);

  Header record_;
  bool inRecord_ = false, blockOnWrongTag_ = false, blocked_ = false;

  uint64_t records_ = 0, lastProgress_ = 0;
  std::optional<Milliseconds> lastOwed_;  // by the control's clock
  Stall loss_;
  uint64_t lastReceived_ = 0;
  std::chrono::steady_clock::time_point progressedAt_ = std::chrono::steady_clock::now() - control_->age();
  std::chrono::steady_clock::time_point windowProbedBy_;
};

}  // namespace hushring
