// A fabric socket made of UCX's active messages. docs/reference/protocol.md has their format.
#pragma once

#include "net/transport/fabric.h"
#include "net/transport/ucx/worker.h"

namespace hushring::ucx {

std::unique_ptr<FabricSocket> openFabricSocket(Worker& worker, bool sending);

}  // namespace hushring::ucx
