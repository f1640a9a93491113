// The sending end of a channel: cut, seal, write. A subclass does the writing.
#pragma once

#include "net/channel/channel.h"

namespace hushring {

// A send that is done needs no further call to arrive, not even after the channel's end.
class Sender : public Channel {
 protected:
  Sender(Session& session, Workspace& workspace, const Profile& profile, const LinkCost& link);

  // Cuts a record of at most so many segments off the current message, and fills in its header. Null if there is no
  // room for now.
  Piece* cutRecord(Cut cut);

 private:
  uint64_t rekeyBytes_;
  bool announceKey_ = false;
};

}  // namespace hushring
