// A GPU that is ready to seal: its tested engine, its escort and their threads.
#pragma once

#include "kernels/escort/monitor_threads.h"
#include "kernels/escort/runtime_calls.h"
#include "kernels/gpu_direct.h"

namespace hushring {

class GpuRuntime {
 public:
  struct Options {
    size_t poolBytes;
    std::chrono::milliseconds timeout;
    // How many can be escorted at a time. With 0, the sweeper launches every worker.
    size_t communicators = 0;
    GpuDirect::Sizer deviceStagingSlots;  // may be empty
  };

  // `device` must be the calling thread's current GPU.
  GpuRuntime(int device, const Options& options);

  // For a runtime that is never destroyed: its threads must not call CUDA while that is unloading.
  void stopThreadsAtExit();

  const GpuDirect& gpuDirect() const { return gpuDirect_; }
  DeviceEngine& engine() { return engine_; }
  escort::Escort& escort() { return escort_; }

 private:
  void prepareEscort(size_t communicators);

  const GpuDirect gpuDirect_;
  DeviceEngine engine_;
  escort::RuntimeCalls cuda_{engine_};
  PinnedMemory<escort::CommWords> words_;
  DeviceMemory<escort::CommCounters> counters_;
  escort::Escort escort_;
  std::optional<escort::MonitorThreads> threads_;
  const pid_t process_;
};

}  // namespace hushring
