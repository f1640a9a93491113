// Which of the rails that a peer offers over TCP can be reached from here.
#pragma once

#include "base/awake_timer.h"
#include "net/connection/search.h"
#include "net/connection/session.h"

namespace hushring {

// Never blocks.
class RailSurvey {
 public:
  // `offered` has an address for each data socket of a connection to this handle.
  RailSurvey(const Endpoint& endpoint, const Handle& handle, std::vector<Address> offered);

  // Where each data socket should go. Those of a rail that is out of reach share the others, or the handle's address.
  std::optional<std::vector<Address>> poll();

 private:
  struct Rail {
    Address offered;
    std::optional<Search> search;  // until it is settled
    std::optional<Address> found;
  };

  bool settle(Rail& rail, bool late);

  const Endpoint& endpoint_;
  const Address primary_;
  const std::vector<Address> offered_;
  std::list<Rail> rails_;
  AwakeTimer timer_;
};

}  // namespace hushring
