// Whether this process uses the device engine under NCCL, and each GPU's share of it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/settings.h"
#include "engine/engine.h"
#include "nccl/release.h"

namespace hushring::nccl {

struct EngineDecision {
  bool device = false;
  std::string reason;  // for the log: which condition failed, or that all hold
};

// Called once, from the first net init. `abi` is the version of the table that NCCL chose. For the device engine it
// also has NCCL hand over device pointers. Throws if HUSHRING_ENGINE=device cannot be met.
EngineDecision decideEngine(const Settings& settings, int abi,
                            const std::optional<NcclRelease>& release = callingNcclRelease());

// Lives as long as the process.
struct Gpu {
  Engine& engine;
  Bytes staging;  // pinned, in slots of kStagingSlotBytes
  std::function<Bytes(size_t stagingSlots)> extendStaging;
};

// The calling thread's current GPU, which the first call sets up and tests. Only from net init, after a decision for
// the device engine.
const Gpu& currentGpu(const Settings& settings);
// As currentGpu, but under HUSHRING_ENGINE=auto a GPU that fails gives a warning and null, and stays on the host
// engine.
const Gpu* currentGpuOrHost(const Settings& settings);

void warnOfHostEngine(std::string_view reason);

// While an EscortUse lives, each of NCCL's kernels on its GPU gets a worker.
struct EndEscortUse {
  void operator()(const Gpu* gpu) const noexcept;
};
using EscortUse = std::unique_ptr<const Gpu, EndEscortUse>;

// Throws unless NCCL has taken our profiler table for this GPU. No CUDA call.
[[nodiscard]] EscortUse requireEscort(const Gpu& gpu);

// How many GPUs the driver shows, or 0 without one.
unsigned visibleGpus() noexcept;

}  // namespace hushring::nccl
