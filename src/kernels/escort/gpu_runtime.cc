#include "kernels/escort/gpu_runtime.h"

#include <unistd.h>

#include <cstdlib>

namespace hushring {

GpuRuntime::GpuRuntime(int device, const Options& options)
    : gpuDirect_(device, options.deviceStagingSlots),
      engine_(device, options.poolBytes, 0, gpuDirect_.memory()),
      words_(options.communicators ? allocatePinned<escort::CommWords>(options.communicators) : nullptr),
      counters_(options.communicators ? allocateOnDevice<escort::CommCounters>(options.communicators) : nullptr),
      escort_(cuda_, {words_.get(), options.communicators}, counters_.get()),
      process_(getpid()) {
  engine_.selfTest();
  if (options.communicators) prepareEscort(options.communicators);
  threads_.emplace(escort_, options.timeout);
}

// Also loads the marker, which would later wait for the device, and shows that the driver has stream waits.
void GpuRuntime::prepareEscort(size_t communicators) {
  const CudaStream stream = makeUrgentStream();
  checkCuda(cudaMemsetAsync(counters_.get(), 0, communicators * sizeof(escort::CommCounters), stream.get()),
            "clearing the escort's counters");
  cuda_.storeInStream(stream.get(), words_[0].launches.reached, 0);
  cuda_.awaitInStream(stream.get(), words_[0].launches.reached, 0);
  checkCuda(cudaStreamSynchronize(stream.get()), "running the escort's marker");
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
