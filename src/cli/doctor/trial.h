// A trial of every NIC: a real handshake, and a sealed message that is longer than any packet.
#pragma once

#include "cli/doctor/report.h"
#include "net/network.h"
#include "tune/plain_bootstrap.h"

namespace hushring::cli {

// The peer connects to each NIC of this node, and this node to each of the peer's. Both report each one that fails.
// Without `ranks`, the node is its own peer. With `gpu`, the NICs register its staging and not the host's. Returns
// whether all passed.
bool tryEveryNic(Report& report, Network& network, tuning::PlainBootstrap* ranks, Workspace* gpu = nullptr);

}  // namespace hushring::cli
