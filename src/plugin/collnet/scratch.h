// A leader's scratch memory on its GPU.
#pragma once

#include "coll/group/gpu_memory.h"
#include "nccl/device_mode.h"

namespace hushring::plugin {

// Allocating or freeing can wait for an NCCL kernel that waits for us. So memory is handed out only while the leader is
// being set up, on a thread that has its GPU selected, and goes back to a pool of the process's, never to CUDA.
class Scratch final : public GpuMemory {
 public:
  // `gpu` may be null if nothing is allocated.
  explicit Scratch(const nccl::Gpu* gpu) : gpu_(gpu) {}

  void endSetUp() { settingUp_ = false; }

  void adoptThread() override {}
  std::shared_ptr<uint8_t> allocate(size_t bytes) override { return take(bytes, false); }
  std::shared_ptr<uint8_t> allocateMapped(size_t bytes) override { return take(bytes, true); }
  std::shared_ptr<uint8_t> pin(Bytes memory) override;

 private:
  std::shared_ptr<uint8_t> take(size_t bytes, bool onHost) const;

  const nccl::Gpu* const gpu_;
  bool settingUp_ = true;
};

}  // namespace hushring::plugin
