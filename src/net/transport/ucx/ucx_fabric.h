// UCX as a fabric. Nothing links UCX: it is loaded when it is first wanted.
#pragma once

#include <chrono>
#include <string>

#include "net/transport/fabric.h"
#include "net/transport/tcp/interfaces.h"

namespace hushring::ucx {

struct Opened {
  std::unique_ptr<Fabric> fabric;
  std::string version;
};

// An empty `library` means the loader's libucp. `transports` is the user's UCX_TLS. Throws if UCX is missing, or cannot
// use the first NIC. `timeout` bounds the start of each NIC's worker.
Opened openFabric(const std::string& library, const std::vector<Interface>& nics, bool rdma,
                  std::string_view transports, std::chrono::milliseconds timeout = {});

}  // namespace hushring::ucx
