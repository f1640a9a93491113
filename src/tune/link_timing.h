// Measuring the link to a peer. Both ends make the same calls, one of them as the leader, and get the same results.
#pragma once

#include "tune/duplex.h"

namespace hushring::tuning {

// Bare TCP sockets that carry filler. The sealed `peer` keeps the two ends in step.
class LinkTimer {
 public:
  LinkTimer(Duplex& peer, bool leads, const Address& local, const Settings& settings);

  // In microseconds, for one byte.
  double halfRoundTrip(unsigned repeats);
  // GB/s away from the leader, on this many sockets with a thread each.
  double rate(unsigned sockets, std::chrono::milliseconds duration);

 private:
  Duplex& peer_;
  bool leads_;
  Timeout timeout_;
  std::vector<std::unique_ptr<Socket>> sockets_;
};

// The time for one sealed message: half a round trip.
double timeMessage(Duplex& peer, bool leads, size_t bytes, unsigned repeats);

}  // namespace hushring::tuning
