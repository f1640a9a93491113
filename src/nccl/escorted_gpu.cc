#include "nccl/escorted_gpu.h"

#include <atomic>
#include <mutex>

#include "base/log.h"
#include "coll/device_staging.h"
#include "kernels/escort/gpu_runtime.h"
#include "kernels/helper/proof.h"
#include "kernels/helper/spawn.h"
#include "kernels/helper/takeover_engine.h"
#include "kernels/pinned_staging.h"

namespace hushring::nccl {
namespace {

using namespace std::chrono_literals;

constexpr size_t kCommunicators = 4096;
// A proof that passes takes milliseconds, and so does a copy. This leaves room for a GPU or a core that others use.
constexpr std::chrono::milliseconds kHelperTimeout = 10s;
constexpr std::chrono::milliseconds kBranchTimeout = 1s;

// The mailbox, the keys and the escort's words are pinned too, so 1/128 of the pool's bytes is set aside for them,
// which is enough at the default size.
constexpr size_t kBookkeepingShare = 128;

// The most that a kernel needs in NVIDIA's wheels of NCCL 2.28.9, 2.30.7 and 2.32.7 is 2,040, by cuobjdump -res-usage.
constexpr size_t kNcclStackBytes = 2048;

// A launch that needs a larger stack waits for the GPU to go idle, and so NCCL's would wait for its worker to leave.
// NCCL_SET_STACK_SIZE would avoid that too, but it also lowers a limit that the program has raised.
void raiseStackLimit() {
  size_t limit = 0;
  checkCuda(cudaDeviceGetLimit(&limit, cudaLimitStackSize), "reading the GPU's stack limit");
  if (limit >= kNcclStackBytes) return;
  checkCuda(cudaDeviceSetLimit(cudaLimitStackSize, kNcclStackBytes), "raising the GPU's stack limit");
}

class GpuEntry {
 public:
  GpuEntry(int device, const Settings& settings, const DeviceStagingPlan& plan)
      : helper_(startHelper(settings)),
        runtime_(device, {.poolBytes = settings.poolBytes - settings.poolBytes / kBookkeepingShare,
                          .timeout = settings.timeout,
                          .communicators = kCommunicators,
                          .deviceStagingSlots = plan}),
        gpu_{{engineFor(settings), engine().staging(), [this](size_t slots) { return engine().extendStaging(slots); },
              attachDeviceStaging(plan)},
             device,
             runtime_.escort(),
             helper_.get()} {
    int multiprocessors = 0;
    checkCuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device), "counting SMs");
    escort::Escort::Policy policy{.inGraphs = helper::branchesOverlap(kBranchTimeout),
                                  .multiprocessors = static_cast<unsigned>(multiprocessors),
                                  .blocksForUnknownLink = engine().width(),
                                  .cipher = settings.cipher};
    // Without a helper, a worker that leaves too soon can mean a stall.
    if (!helper_)
      policy.brief = policy.forLaunch = std::exchange(policy.linger, std::max(policy.linger, settings.timeout));
    if (!policy.inGraphs) logInfo("a graph's branches do not overlap on GPU ", device, ", so graphs get no worker");
    runtime_.escort().setPolicy(policy);
    raiseStackLimit();
  }

  DeviceEngine& engine() { return runtime_.engine(); }
  const EscortedGpu& gpu() const { return gpu_; }
  void stopThreadsAtExit() { runtime_.stopThreadsAtExit(); }

  GpuEntry* next = nullptr;

 private:
  static void doWithoutHelper(const Settings& settings, const Error& why) {
    if (settings.engine != EngineChoice::kDevice) throw why;
    logWarning(why.what(), ". HUSHRING_ENGINE=device goes on without it, so a CUDA call that blocks can stall the job");
  }

  // It starts while the kernels are being tested.
  static std::unique_ptr<helper::CopyHelper> startHelper(const Settings& settings) {
    try {
      return std::make_unique<helper::CopyHelper>(helper::findProgram(), std::max(settings.timeout, kHelperTimeout));
    } catch (const Error& error) {
      doWithoutHelper(settings, error);
      return nullptr;
    }
  }

  Engine& engineFor(const Settings& settings) {
    if (!helper_) return engine();
    try {
      helper_->process().awaitStart();
      helper::prove(*helper_, kHelperTimeout);
    } catch (const Error& error) {
      doWithoutHelper(settings, error);
      helper_.reset();
      return engine();
    }
    uint8_t* const staging = engine().staging().data();
    uint8_t* const onDevice = runtime_.gpuDirect().memory().data();
    staging_ = helper_->attachHost(staging, PinnedStaging::kMaxStagingSlots * kStagingSlotBytes);
    escort::Escort& escort = runtime_.escort();
    escort.noteHelper();
    return takeover_.emplace(
        engine(), *helper_,
        helper::TakeoverEngine::Options{.slotOf =
                                            [staging, onDevice](const Chunk& chunk, uint32_t segment) {
                                              return (chunk.stagedOnDevice ? onDevice : staging) +
                                                     chunk.stagingSlots[segment] * kStagingSlotBytes;
                                            },
                                        .presence = [&escort] { return escort.presence(); },
                                        .fail = [&escort](const Error& error) { escort.fail(error); },
                                        .timeout = settings.timeout});
  }

  // A record there could not be taken over unless the helper has mapped it, so then none is staged there.
  DeviceStaging attachDeviceStaging(const DeviceStagingPlan& plan) {
    const Bytes memory = runtime_.gpuDirect().memory();
    try {
      if (helper_ && !memory.empty()) deviceStaging_ = helper_->attach(memory.data(), memory.size());
    } catch (const Error& error) {
      logWarning("staging in host memory, which is slower: the copy helper cannot map the GPU's: ", error.what());
      return {};
    }
    return stagingFor(plan, runtime_.gpuDirect());
  }

  std::unique_ptr<helper::CopyHelper> helper_;
  GpuRuntime runtime_;
  helper::CopyHelper::Attachment staging_, deviceStaging_;
  std::optional<helper::TakeoverEngine> takeover_;
  const EscortedGpu gpu_;
};

// A list that only grows, so that a look-up never waits for another GPU's set-up.
std::atomic<GpuEntry*> entries;

GpuEntry* findEntry(int device) {
  GpuEntry* entry = entries;
  while (entry && entry->engine().device() != device) entry = entry->next;
  return entry;
}

}  // namespace

const EscortedGpu& escortGpu(int device, const Settings& settings, const DeviceStagingPlan& plan) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (const GpuEntry* known = findEntry(device)) return known->gpu();
  const RelaxedCaptureGuard relaxed;
  auto* const entry = new GpuEntry(device, settings, plan);
  entry->next = entries;
  entries = entry;
  entry->stopThreadsAtExit();
  return entry->gpu();
}

escort::Escort* currentEscort() {
  if (!anyGpuEscorted()) return nullptr;
  int device = 0;
  checkCuda(cudaGetDevice(&device), "cudaGetDevice");
  GpuEntry* const entry = findEntry(device);
  return entry ? &entry->gpu().escort : nullptr;
}

bool anyGpuEscorted() noexcept { return entries != nullptr; }

}  // namespace hushring::nccl
