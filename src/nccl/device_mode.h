// Whether this process uses the device engine under NCCL, and each GPU's share of it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/settings.h"
#include "engine/engine.h"
#include "nccl/release.h"
#include "net/transport/device_staging.h"

namespace hushring::nccl {

struct EngineDecision {
  bool device = false;
  std::string reason;  // for the log: which condition failed, or that all hold
};

// Called once, from the first net init. `abi` is the version of the table that NCCL chose. For the device engine it
// also has NCCL hand over device pointers. Throws if HUSHRING_ENGINE=device cannot be met.
EngineDecision decideEngine(const Settings& settings, int abi,
                            const std::optional<NcclRelease>& release = callingNcclRelease(),
                            const DeviceStagingPlan& plan = {});

// Lives as long as the process.
struct Gpu {
  Engine& engine;
  Bytes staging;  // pinned, in slots of kStagingSlotBytes
  std::function<Bytes(size_t stagingSlots)> extendStaging;
  DeviceStaging onDevice;  // may have no memory
};

// The calling thread's current GPU, which the first call sets up and tests. Only from net init, after a decision for
// the device engine.
const Gpu& currentGpu(const Settings& settings, const DeviceStagingPlan& plan);
// As currentGpu, but under HUSHRING_ENGINE=auto a GPU that fails gives a warning and null, and stays on the host
// engine.
const Gpu* currentGpuOrHost(const Settings& settings, const DeviceStagingPlan& plan);

void warnOfHostEngine(std::string_view reason);

// Something is in force for as long as this is held. Dropping it makes no CUDA call.
using Hold = std::shared_ptr<const void>;

// Has the communicator's kernels escorted, by workers that can keep up with the interface. Its `rate` is in GB/s, or 0
// if unknown. No CUDA call.
[[nodiscard]] Hold escortKernels(const Gpu& gpu, uint64_t commId, size_t interface, double rate);

// Lets the GPU's engine finish jobs on this memory without a worker. For device memory it makes CUDA calls,
// and throws if the copy helper cannot map it. It must be dropped before the memory is freed.
[[nodiscard]] Hold attachMemory(const Gpu& gpu, const void* data, size_t bytes, bool onDevice);

// How many GPUs the driver shows, or 0 without one.
unsigned visibleGpus() noexcept;

}  // namespace hushring::nccl
