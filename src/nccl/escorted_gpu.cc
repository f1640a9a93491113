#include "nccl/escorted_gpu.h"

#include <atomic>
#include <mutex>

#include "kernels/escort/gpu_runtime.h"
#include "kernels/escort/rehearsal.h"

namespace hushring::nccl {
namespace {

// CUDA makes a launch wait at about 1,024 unfinished ones in each of at most 32 hardware queues.
constexpr size_t kEndWords = 32 << 10;
// A rehearsal that passes takes milliseconds. This leaves room for a GPU or a core that others are using.
constexpr std::chrono::seconds kRehearsalTimeout{5};

// The mailbox, the keys and the end words are pinned too, so 1/128 of the pool's bytes is set aside for them, which is
// enough at the default size.
constexpr size_t kBookkeepingShare = 128;

// The most that a kernel needs in NVIDIA's wheels of NCCL 2.28.9, 2.30.7 and 2.32.7 is 2,040, by cuobjdump -res-usage.
constexpr size_t kNcclStackBytes = 2048;

// A launch that needs a larger stack waits for the GPU to go idle, and so NCCL's would wait for its own worker.
// NCCL_SET_STACK_SIZE would avoid that too, but it also lowers a limit that the program has raised.
void raiseStackLimit() {
  size_t limit = 0;
  checkCuda(cudaDeviceGetLimit(&limit, cudaLimitStackSize), "reading the GPU's stack limit");
  if (limit >= kNcclStackBytes) return;
  checkCuda(cudaDeviceSetLimit(cudaLimitStackSize, kNcclStackBytes), "raising the GPU's stack limit");
}

void prepareForNccl(DeviceEngine& engine, escort::RuntimeCalls& cuda) {
  escort::rehearse(engine, cuda, kRehearsalTimeout);
  raiseStackLimit();
}

struct GpuEntry {
  GpuEntry(int device, const Settings& settings)
      : runtime(device, {.poolBytes = settings.poolBytes - settings.poolBytes / kBookkeepingShare,
                         .timeout = settings.timeout,
                         .endWords = kEndWords,
                         .prepare = prepareForNccl}) {}

  GpuRuntime runtime;
  DeviceEngine& engine = runtime.engine();
  const EscortedGpu gpu{{engine, engine.staging(), [this](size_t slots) { return engine.extendStaging(slots); }},
                        runtime.escort()};
  GpuEntry* next = nullptr;
};

// A list that only grows, so that a look-up never waits for another GPU's set-up.
std::atomic<GpuEntry*> entries;

GpuEntry* findEntry(int device) {
  GpuEntry* entry = entries;
  while (entry && entry->engine.device() != device) entry = entry->next;
  return entry;
}

}  // namespace

const EscortedGpu& escortGpu(int device, const Settings& settings) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (const GpuEntry* known = findEntry(device)) return known->gpu;
  const RelaxedCaptureGuard relaxed;
  auto* const entry = new GpuEntry(device, settings);
  entry->next = entries;
  entries = entry;
  entry->runtime.stopThreadsAtExit();
  return entry->gpu;
}

escort::Escort* currentEscort() {
  if (!anyGpuEscorted()) return nullptr;
  int device = 0;
  checkCuda(cudaGetDevice(&device), "cudaGetDevice");
  GpuEntry* const entry = findEntry(device);
  return entry ? &entry->gpu.escort : nullptr;
}

bool anyGpuEscorted() noexcept { return entries != nullptr; }

}  // namespace hushring::nccl
