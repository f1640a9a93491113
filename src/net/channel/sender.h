// The sending end of a channel: cut, seal, write.
#pragma once

#include <deque>

#include "net/channel/channel.h"
#include "net/channel/data_link.h"

namespace hushring {

// A send is done when the operating system has all of it, so it needs no further call to arrive, not even
// after the channel's end: see Lingering.
class Sender final : public Channel {
 public:
  Sender(Session session, Workspace& workspace, const Profile& profile, const LinkCost& link);
  ~Sender() override { close(); }

 private:
  bool advance() override;
  bool stopDataLinks() noexcept override;
  bool cutNext();
  bool write(Piece& piece);

  std::deque<SendLink> links_;
  size_t nextLink_ = 0;
  uint64_t rekeyBytes_;
  bool announceKey_ = false;
};

}  // namespace hushring
