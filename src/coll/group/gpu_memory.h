// The memory that collectives need of a GPU. These calls may block, so they are rare and never made under NCCL.
#pragma once

#include <memory>

#include "base/bytes.h"

namespace hushring {

class GpuMemory {
 public:
  // Each of our threads calls this before the other methods, so that it does not start CUDA on some other GPU.
  virtual void adoptThread() = 0;
  virtual std::shared_ptr<uint8_t> allocate(size_t bytes) = 0;
  // Host memory that kernels reach at the same address.
  virtual std::shared_ptr<uint8_t> allocateMapped(size_t bytes) = 0;
  // Lets kernels reach host memory, at the address returned, for as long as that is held.
  virtual std::shared_ptr<uint8_t> pin(Bytes memory) = 0;

 protected:
  ~GpuMemory() = default;
};

}  // namespace hushring
