// A staging pool and the engines that work on it. There is one for each GPU, and one for the host.
#pragma once

#include "crypto/host_engine.h"
#include "net/staging_pool.h"

namespace hushring {

struct Workspace {
  // With a device engine, `staging` is its pinned memory. Host buffers are still sealed on the host.
  Workspace(Bytes staging, Crew& helpers, Engine* deviceEngine = nullptr, Exposure exposure = Exposure::kExposed)
      : crew(helpers), pool(staging), host(staging, helpers, exposure), device(deviceEngine) {}

  Crew& crew;
  StagingPool pool;
  HostEngine host;
  Engine* const device;
};

}  // namespace hushring
