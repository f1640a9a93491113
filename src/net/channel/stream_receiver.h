// A receiver over data sockets, which bring the records in turn.
#pragma once

#include <deque>

#include "net/channel/data_link.h"
#include "net/channel/receiver.h"

namespace hushring {

class StreamReceiver final : public Receiver {
 public:
  StreamReceiver(Session session, Workspace& workspace, const Profile& profile, const LinkCost& link);
  ~StreamReceiver() override { close(); }

 private:
  bool advance() override;
  bool stopDataLinks() noexcept override;
  template <class Attempt>
  bool read(size_t piecesBefore, Attempt attempt);
  bool cutNext();

  std::deque<ReceiveLink> links_;
  size_t currentLink_ = 0;     // where the current record is, or the next
  bool recordIsWhole_ = true;  // no piece has been taken off it
  unsigned busyLinks_ = 0;     // a bit for each
  bool starved_ = false;       // this pass wanted bytes that have not come
};

}  // namespace hushring
