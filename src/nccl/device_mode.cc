#include "nccl/device_mode.h"

#include <filesystem>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "nccl/device_conditions.h"
#include "nccl/escorted_gpu.h"

namespace hushring::nccl {
namespace {

#ifdef __aarch64__
constexpr bool kMayBeGrace = true;
#else
constexpr bool kMayBeGrace = false;
#endif

}  // namespace

EngineDecision decideEngine(const Settings& settings, int abi, const std::optional<NcclRelease>& release,
                            const DeviceStagingPlan& plan) {
  if (settings.engine == EngineChoice::kHost) return {false, "HUSHRING_ENGINE=host"};
  const bool demanded = settings.engine == EngineChoice::kDevice;
  try {
    requireSuitableNccl(abi);
    requireSameChannelsOnBothEngines(release, kMayBeGrace);
    const bool helped = static_cast<const EscortedGpu&>(currentGpu(settings, plan)).helper;
    askForDevicePointers();
    return {true,
            concat("the self-test ", helped ? "and the copy helper's proof passed" : "passed, with no copy helper",
                   ", on NCCL ", release ? concat(*release) : "of unknown release")};
  } catch (const Error& unmet) {
    if (demanded) throw Error(unmet.kind(), "HUSHRING_ENGINE=device cannot be met: ", unmet.what());
    return {false, unmet.what()};
  }
}

const Gpu& currentGpu(const Settings& settings, const DeviceStagingPlan& plan) {
  return escortGpu(requireSuitableGpu(), settings, plan);
}

const Gpu* currentGpuOrHost(const Settings& settings, const DeviceStagingPlan& plan) {
  if (settings.engine == EngineChoice::kDevice) return &currentGpu(settings, plan);
  static std::mutex mutex;
  static auto& unfit = *new std::set<int>;  // NCCL's threads may outlive the static destructors
  int device = 0;
  checkCuda(cudaGetDevice(&device), "cudaGetDevice");
  const std::lock_guard lock(mutex);
  if (unfit.contains(device)) return nullptr;
  try {
    return &currentGpu(settings, plan);
  } catch (const Error& unmet) {
    unfit.insert(device);
    warnOfHostEngine(unmet.what());
    return nullptr;
  }
}

void warnOfHostEngine(std::string_view reason) {
  logWarning("falling back to the host engine, which seals on the CPU: ", reason,
             ". HUSHRING_ENGINE=host chooses it without this warning");
}

Hold escortKernels(const Gpu& gpu, uint64_t commId, size_t interface, double rate) {
  escort::Escort& escort = static_cast<const EscortedGpu&>(gpu).escort;
  const escort::Escort::Use use{commId, interface, rate};
  escort.add(use);
  return {&gpu, [&escort, use, mark = ForkMark()](const void*) {
            if (!mark.inherited()) escort.drop(use);
          }};
}

Hold attachMemory(const Gpu& gpu, const void* data, size_t bytes, bool onDevice) {
  helper::CopyHelper* const helper = static_cast<const EscortedGpu&>(gpu).helper;
  if (!helper || bytes == 0) return nullptr;
  if (!onDevice) return helper->attachHost(data, bytes);
  const CudaDeviceGuard selected(static_cast<const EscortedGpu&>(gpu).device);
  return helper->attach(data, bytes);
}

// Reads /proc instead of asking CUDA, which the host engine never calls, and which would leave out other ranks' GPUs.
unsigned visibleGpus() noexcept {
  try {
    const std::filesystem::directory_iterator gpus("/proc/driver/nvidia/gpus");
    return std::distance(begin(gpus), end(gpus));
  } catch (const std::exception&) {
    return 0;
  }
}

}  // namespace hushring::nccl
