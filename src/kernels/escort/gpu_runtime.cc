#include "kernels/escort/gpu_runtime.h"

#include <unistd.h>

#include <cstdlib>

namespace hushring {

GpuRuntime::GpuRuntime(int device, const Options& options)
    : engine_(device, options.poolBytes),
      endWords_(options.endWords ? allocatePinned<EndWord>(options.endWords) : nullptr),
      escort_(cuda_, {endWords_.get(), options.endWords}),
      process_(getpid()) {
  engine_.selfTest();
  if (options.prepare) options.prepare(engine_, cuda_);
  threads_.emplace(escort_, options.timeout);
}

// An exit handler that is registered after the CUDA runtime's runs before it. A forked child has none of the threads.
void GpuRuntime::stopThreadsAtExit() {
  on_exit(
      [](int, void* argument) {
        auto& runtime = *static_cast<GpuRuntime*>(argument);
        if (runtime.process_ == getpid() && runtime.threads_) runtime.threads_->stop();
      },
      this);
}

}  // namespace hushring
