// A staging pool and the engines that work on it. There is one for each GPU, and one for the host.
#pragma once

#include <atomic>
#include <functional>

#include "base/pages.h"
#include "engine/host_engine.h"
#include "net/channel/staging_pool.h"

namespace hushring {

// How a workspace with a device engine gets more staging.
struct StagingGrowth {
  // Pins so many more staging slots of the engine's staging, which takes CUDA calls.
  std::function<Bytes(size_t stagingSlots)> pin;
  // If so, only keepRoom pins, because connections may be made on a thread that must not call CUDA.
  bool onlyAhead = false;
};

// Once its pool has as many connections as homes, it grows by extensions: workspaces with small pools of their own.
// They last as long as it does. Safe from any thread.
class Workspace {
 public:
  struct EndVacancy {
    void operator()(Workspace* workspace) const noexcept { --workspace->promised_; }
  };
  // While it lives, a home in that workspace's pool is kept for the connection that its holder is making.
  using Vacancy = std::unique_ptr<Workspace, EndVacancy>;

  // With a device engine, `staging` is its pinned memory. Host buffers are still sealed on the host.
  Workspace(Bytes staging, ThreadPool& helpers, Engine* deviceEngine = nullptr, Exposure exposure = Exposure::kExposed,
            StagingGrowth growth = {});

  // In this workspace or the first extension that has room. If it cannot grow, the connection meets the pool's limit.
  Vacancy vacancy();
  // Grows, if need be, so that a quarter as many connections as the first pool holds can be added without growing.
  void keepRoom();

  ThreadPool& threadPool;
  StagingPool pool;
  HostEngine host;
  Engine* const device;

 private:
  // The engines number their staging slots from the start of `staging`, and the pool has the last `staging slots` of
  // it.
  Workspace(const Workspace& first, Bytes staging, size_t stagingSlots, Pages pages);

  size_t room();
  bool growTo(size_t homes);
  std::unique_ptr<Workspace> makeExtension();

  const StagingGrowth growth_;
  const Pages pages_;  // of an extension on the host
  std::atomic<size_t> promised_ = 0;

  std::mutex growing_;  // held across CUDA calls, so whoever only looks for room does not take it
  bool warned_ = false;
  std::mutex mutex_;  // for the chain, and for promising
  std::unique_ptr<Workspace> next_;
};

}  // namespace hushring
