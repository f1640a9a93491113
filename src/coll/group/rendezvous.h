// Ways to gather the member table. None needs to be trusted. Each blocks, for about the time-out at most.
#pragma once

#include "coll/group/seat.h"

namespace hushring {

// Rank 0 holds a connection to every rank while it waits.
inline constexpr uint32_t kMaxRanksByAddress = 1024;

// What the other ranks dial, and what rank 0 listens on.
Address resolve(const HostAndPort& where);
Address listeningAddress(const HostAndPort& where);

// Rank 0 listens there, collects the rows over sealed connections and sends everyone the table.
MemberTable meetAtAddress(const HostAndPort& address, const Identity& identity, const Seat& seat);

// A caller's key-value store, which every rank can reach.
class Store {
 public:
  virtual void set(const std::string& key, ConstBytes value) = 0;
  // Fills `value` and returns true if the key is there or arrives within `wait`.
  virtual bool get(const std::string& key, Bytes value, Milliseconds wait) = 0;

 protected:
  ~Store() = default;
};

MemberTable meetInStore(Store& store, const Identity& identity, const Seat& seat);

}  // namespace hushring
