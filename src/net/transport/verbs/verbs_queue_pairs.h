// A connection's queue pairs, on libibverbs.
#pragma once

#include "net/transport/queue_pairs.h"
#include "net/transport/verbs/port.h"

namespace hushring::verbs {

// One rail on each port. `firstNic` is the first one's number among the fabric's.
std::unique_ptr<QueuePairs> openQueuePairs(const std::vector<Port*>& ports, uint8_t firstNic, bool sending);

}  // namespace hushring::verbs
