// A staging pool and the engines that work on it. There is one for each GPU, and one for the host.
#pragma once

#include <atomic>
#include <functional>

#include "base/pages.h"
#include "engine/host_engine.h"
#include "net/channel/staging_pool.h"
#include "net/transport/device_staging.h"

namespace hushring {

// How a workspace with a device engine gets more staging.
struct StagingGrowth {
  // Pins this many more slots of the engine's staging, which takes CUDA calls.
  std::function<Bytes(size_t stagingSlots)> pin;
  // If set, only keepRoom() pins, because connections may be made on a thread that must not call CUDA.
  bool onlyAhead = false;
};

// Slots in a GPU's own memory, for long records over a fabric that reaches it. None is reserved: a connection that gets
// none uses pinned slots.
struct DevicePool {
  explicit DevicePool(DeviceStaging memory) : staging(std::move(memory)), pool(staging.memory, 0, 0) {}

  const DeviceStaging staging;
  StagingPool pool;
};

// Once all of its pool's reserved slots are taken, a workspace grows by extensions: further workspaces with small pools
// of their own, which live as long as it does. Safe from any thread.
class Workspace {
 public:
  struct EndReservation {
    void operator()(Workspace* workspace) const noexcept { --workspace->reservations_; }
  };
  // Keeps one of a workspace's reserved slots free for the connection that the holder is making.
  using Reservation = std::unique_ptr<Workspace, EndReservation>;

  // With a device engine, `staging` is its pinned memory, and `onDevice` any that it has on the GPU. Host buffers are
  // still sealed on the host.
  Workspace(Bytes staging, ThreadPool& helpers, Engine* deviceEngine = nullptr, Exposure exposure = Exposure::kExposed,
            StagingGrowth growth = {}, DeviceStaging onDevice = {});

  // Reserves in this workspace or the first extension with room. If there is none and growing fails, it returns this
  // workspace, whose pool then refuses the connection.
  Reservation reserve();
  // Grows, if need be, so that a quarter as many connections as the first pool holds can be added without growing.
  void keepRoom();

  ThreadPool& threadPool;
  StagingPool pool;
  HostEngine host;
  Engine* const device;
  const std::shared_ptr<DevicePool> devicePool;  // may be null; extensions share it

 private:
  // An extension. Its engines number slots from the start of `staging`, and its pool has the last `stagingSlots`.
  Workspace(const Workspace& first, Bytes staging, size_t stagingSlots, Pages pages);

  size_t room();
  bool growTo(size_t connections);
  std::unique_ptr<Workspace> makeExtension();

  const StagingGrowth growth_;
  const Pages pages_;  // of an extension on the host
  std::atomic<size_t> reservations_ = 0;

  std::mutex growing_;  // held across CUDA calls, so a thread that only looks for room does not take it
  bool warned_ = false;
  std::mutex mutex_;  // for the chain of extensions, and for reserving
  std::unique_ptr<Workspace> next_;
};

}  // namespace hushring
