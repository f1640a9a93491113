// A GPU that is ready to seal: its tested engine, its escort and their threads.
#pragma once

#include <functional>

#include "kernels/escort/monitor_threads.h"
#include "kernels/escort/runtime_calls.h"

namespace hushring {

class GpuRuntime {
 public:
  struct Options {
    size_t poolBytes;
    std::chrono::milliseconds timeout;
    // With 0, no launch can be escorted, and the sweeper launches a worker whenever there are jobs.
    size_t endWords = 0;
    // Runs after the self-test, while nothing else launches workers.
    std::function<void(DeviceEngine&, escort::RuntimeCalls&)> prepare;
  };

  // `device` must be the calling thread's current GPU.
  GpuRuntime(int device, const Options& options);

  // For a runtime that is never destroyed: its threads must not call CUDA while that is unloading.
  void stopThreadsAtExit();

  DeviceEngine& engine() { return engine_; }
  escort::Escort& escort() { return escort_; }

 private:
  DeviceEngine engine_;
  escort::RuntimeCalls cuda_{engine_};
  PinnedMemory<EndWord> endWords_;
  escort::Escort escort_;
  std::optional<escort::MonitorThreads> threads_;
  const pid_t process_;
};

}  // namespace hushring
