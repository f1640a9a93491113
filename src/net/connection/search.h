// Finding which of several addresses leads to a listener. An address can lead nowhere, to another machine, or back to
// this one, so a probe asks whatever answers there whether it has the listener.
#pragma once

#include <list>

#include "base/text.h"
#include "net/connection/wire.h"
#include "net/transport/tcp/dialer.h"

namespace hushring {

// Never blocks, and keeps trying every address.
class Search {
 public:
  // Without a listener, any port that accepts a connection will do.
  Search(const std::optional<ListenerId>& listener, std::chrono::milliseconds timeout);

  // Earlier addresses are preferred. A link-local one is tried on every link, first on that of its scope.
  void add(const Address& address);
  std::optional<Address> poll();

  // Whether each address has failed at least once.
  bool exhausted() const;
  // Each address with the reason why it failed, for an error message.
  std::string obstacles() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Trial {
    Trial(const Address& address, std::chrono::milliseconds timeout) : dialer(address, timeout) {}

    Dialer dialer;
    std::unique_ptr<Socket> probe;
    std::optional<Clock::time_point> begun, failed, succeeded;
    Clock::time_point asked;
    VersionAnswer::Encoded answer{};  // the longest that a probe gets
    size_t answerBytes = 0;
    bool refused = false;
    std::string obstacle = "no answer";
  };

  void advance(Trial& trial) const;

  const std::optional<ListenerId> listener_;
  const std::chrono::milliseconds timeout_;
  std::list<Trial> trials_;
};

// A link-local address with the scope of each link that it could be on, and any other as it is.
std::vector<Address> onEachLink(const Address& address);

// These two block until the search succeeds, and throw after the time-out. The name is looked up again and again,
// since a pod's appears, or changes, only after the pod has started.
Address findListener(const HostAndPort& where, const std::optional<ListenerId>& listener,
                     std::chrono::milliseconds timeout);
Address findListener(const std::vector<Address>& addresses, const ListenerId& listener,
                     std::chrono::milliseconds timeout);

}  // namespace hushring
