// What the plugin sets up once for each process.
#pragma once

#include <map>

#include "nccl/device_mode.h"
#include "nccl/release.h"
#include "net/network.h"
#include "plugin/devices.h"

namespace hushring::plugin {

// Setting up never fails, since NCCL would then fall back to a network that sends in clear. The error is kept instead,
// and there is always a device, so that NCCL commits to us and meets the error when it first connects.
class Process {
 public:
  // The first call sets up, and so does the first in a forked child. `abi` is the version of the table that NCCL took.
  static Process& start(int abi);
  // Throws before start().
  static Process& get();

  const std::vector<Device>& devices() const { return devices_; }
  const std::optional<nccl::NcclRelease>& release() const { return release_; }
  bool offersCollNet() const { return collNet_; }
  bool hasDeviceEngine() const { return deviceEngine_; }

  // These throw the kept error.
  Network& network();
  // The calling thread's GPU, or null if it has the host engine. Makes CUDA calls, so only for init.
  const nccl::Gpu* currentGpu();
  // Each GPU has one workspace, whose threads stay near the first NIC that NCCL pairs the GPU with.
  Workspace& workspace(const nccl::Gpu* gpu, size_t interface);

 private:
  explicit Process(int abi);
  void setUp(int abi);

  const ForkMark mark_;
  const bool collNet_;
  std::optional<Error> error_;
  std::optional<nccl::NcclRelease> release_;
  std::optional<Network> network_;
  std::vector<Device> devices_;
  bool deviceEngine_ = false;
  DeviceStagingPlan stagingPlan_;
  std::atomic<bool> usesGpu_ = false;  // some GPU has passed the device engine's conditions
  std::mutex mutex_;
  std::map<const nccl::Gpu*, Workspace> workspaces_;
};

}  // namespace hushring::plugin
