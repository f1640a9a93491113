#include "nccl/escorted_gpu.h"

#include <unistd.h>

#include <cstdlib>
#include <map>

#include "kernels/escort/monitor_threads.h"
#include "kernels/escort/rehearsal.h"
#include "kernels/escort/runtime_calls.h"

namespace hushring::nccl {
namespace {

// CUDA makes a launch wait at about 1,024 unfinished ones in each of at most 32 hardware queues.
constexpr size_t kEndWords = 32 << 10;
// A rehearsal that passes takes milliseconds. This leaves room for a GPU or a core that others are using.
constexpr std::chrono::seconds kRehearsalPatience{5};

// The mailbox, the keys and the end words are pinned too, and the default pool has room for them in this part.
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

struct Station {
  Station(int device, const Settings& settings)
      : engine(device, settings.poolBytes - settings.poolBytes / kBookkeepingShare) {
    engine.selfTest();
    escort::rehearse(engine, port, kRehearsalPatience);
    raiseStackLimit();
    monitors.emplace(escort, settings.timeout);
  }

  DeviceEngine engine;
  escort::RuntimeCalls port{engine};
  PinnedMemory<EndWord> words = allocatePinned<EndWord>(kEndWords);
  escort::Escort escort{port, {words.get(), kEndWords}};
  std::optional<escort::MonitorThreads> monitors;
  const EscortedGpu gpu{
      {engine, engine.staging(), [this](size_t stagingSlots) { return engine.extendStaging(stagingSlots); }}, escort};
  const pid_t process = getpid();
  Station* next = nullptr;
};

// A list that only grows, so that neither a look-up nor the exit waits for another GPU's set-up.
std::atomic<Station*> stations;

Station* findStation(int device) {
  Station* station = stations;
  while (station && station->engine.device() != device) station = station->next;
  return station;
}

// Registered after the CUDA runtime's own exit handler, and so run before it. A forked child has none of the threads.
void stopMonitors() {
  for (Station* station = stations; station; station = station->next) {
    if (station->process == getpid() && station->monitors) station->monitors->stop();
  }
}

}  // namespace

const EscortedGpu& escortGpu(int device, const Settings& settings) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (const Station* known = findStation(device)) return known->gpu;
  const RelaxedCaptureGuard relaxed;
  auto* const station = new Station(device, settings);
  station->next = stations;
  stations = station;
  std::atexit(stopMonitors);
  return station->gpu;
}

escort::Escort* currentEscort() {
  if (!anyGpuEscorted()) return nullptr;
  int device = 0;
  checkCuda(cudaGetDevice(&device), "cudaGetDevice");
  Station* const station = findStation(device);
  return station ? &station->escort : nullptr;
}

bool anyGpuEscorted() noexcept { return stations != nullptr; }

}  // namespace hushring::nccl
