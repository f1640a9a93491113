// A GPU outside NCCL. No kernel spins here waiting for us, so a worker is simply launched whenever jobs are posted.
#pragma once

#include <functional>

#include "coll/group/gpu_memory.h"
#include "net/network.h"

struct CUstream_st;

namespace hushring {

// Never destroyed, since its threads may be needed until the process ends. Safe from any thread.
class OnDemandGpu final : public GpuMemory {
 public:
  // Allocates the pinned pool and tests the kernels.
  OnDemandGpu(int device, Network& network);
  ~OnDemandGpu();

  int device() const { return device_; }
  Workspace& workspace();

  void adoptThread() override;
  std::shared_ptr<uint8_t> allocate(size_t bytes) override;
  std::shared_ptr<uint8_t> allocateMapped(size_t bytes) override;
  std::shared_ptr<uint8_t> pin(Bytes memory) override;

  // Returns a predicate that is true once the work now in the stream has finished, and throws if that work has failed.
  std::function<bool()> after(CUstream_st* stream);

 private:
  struct State;

  const int device_;
  const std::unique_ptr<State> state_;
};

// The GPU whose memory this is, or nothing for the host's. It never starts CUDA.
std::optional<int> gpuHolding(const void* pointer);

}  // namespace hushring
