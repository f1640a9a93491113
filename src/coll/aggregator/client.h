// A group's side of `hushring aggregate`.
#pragma once

#include "coll/group/group.h"

namespace hushring::aggregator {

// Attaches the servers of HUSHRING_AGGREGATOR to the first `lanes` collective lanes, as reducers. There is a team for
// each lane, rail and server. Blocks until this rank's teams are complete, and returns the longest round trip to a
// server.
std::chrono::microseconds join(Group& group, const Secret& groupKey, unsigned lanes);

}  // namespace hushring::aggregator
