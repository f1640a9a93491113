// A conduit made of UCX's active messages. docs/protocol.md has their format.
#pragma once

#include "net/fabric.h"
#include "net/ucx/worker.h"

namespace hushring::ucx {

std::unique_ptr<Conduit> openConduit(Worker& worker, bool sending);

}  // namespace hushring::ucx
