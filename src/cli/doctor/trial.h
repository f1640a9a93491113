// A trial of every NIC: a real handshake, and a sealed message that is longer than any packet.
#pragma once

#include "cli/doctor/report.h"
#include "net/network.h"
#include "tune/plain_bootstrap.h"

namespace hushring::cli {

// The peer connects to each NIC of this node, and this node to each of the peer's. Both report each one that fails.
// Without `ranks`, the node is its own peer. Returns whether all passed.
bool tryEveryNic(Report& report, Network& network, tuning::PlainBootstrap* ranks);

}  // namespace hushring::cli
