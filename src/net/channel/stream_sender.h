// A sender over data sockets, which take the records in turn.
#pragma once

#include <deque>

#include "net/channel/data_link.h"
#include "net/channel/sender.h"

namespace hushring {

// A send is done when the operating system or the fabric has all of it: see Lingering.
class StreamSender final : public Sender {
 public:
  StreamSender(Session session, Workspace& workspace, const Profile& profile, const LinkCost& link);
  ~StreamSender() override { close(); }

 private:
  bool advance() override;
  bool stopDataLinks() noexcept override;
  bool cutNext();
  bool write(Piece& piece);

  std::deque<SendLink> links_;
  size_t nextLink_ = 0;
};

}  // namespace hushring
