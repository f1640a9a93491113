// Ways to gather the member table. None needs to be trusted. Each blocks, for about a time-out in each step.
#pragma once

#include "coll/group/local_member.h"

namespace hushring {

// Rank 0 holds a connection to every rank while it waits.
inline constexpr uint32_t kMaxRanksByAddress = 1024;

// One address of the host, IPv4 if it has one.
Address resolve(const HostAndPort& where);
// The address to listen on when peers are told to connect to `where`. A host name may resolve differently on other
// machines (Debian maps a host's own to 127.0.1.1), so a name gives the wildcard address.
Address listeningAddress(const HostAndPort& where);
// The same for rank 0 of a job, whose own interface has the address `own`. Like PyTorch's store, it listens on the
// wildcard for a numeric address too, which may be a floating IP, or 127.0.0.1 on this node alone. The exception is a
// job that is kept wholly on loopback.
Address rendezvousAddress(const HostAndPort& where, const Address& own);

// Rank 0 listens there, collects the rows over sealed connections and sends everyone the table. Both kinds of
// rendezvous move `local`, if its Choice allows, to the interface that leads to the other nodes.
MemberTable rendezvousAtAddress(const HostAndPort& address, const Identity& identity, LocalMember& local);

// A caller's key-value store, which every rank can reach.
class Store {
 public:
  virtual void set(const std::string& key, ConstBytes value) = 0;
  // Fills `value` and returns true if the key is there or arrives within `wait`.
  virtual bool get(const std::string& key, Bytes value, Milliseconds wait) = 0;

  // How long to wait for a rank. Without it, that follows from the time-out.
  std::optional<Milliseconds> patience;

 protected:
  ~Store() = default;
};

MemberTable rendezvousInStore(Store& store, const Identity& identity, LocalMember& local);

}  // namespace hushring
