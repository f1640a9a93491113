// The GPUs on which this process runs the device engine. They are never torn down: NCCL may call in until the end.
#pragma once

#include "kernels/escort/escort.h"
#include "kernels/helper/copy_helper.h"
#include "nccl/device_mode.h"

namespace hushring::nccl {

struct EscortedGpu : Gpu {
  int device;
  escort::Escort& escort;
  helper::CopyHelper* helper;  // null only under HUSHRING_ENGINE=device
};

// For the calling thread's current GPU, whose number is `device`. The first call allocates, tests the kernels, starts
// and proves the copy helper, and starts the threads; if it throws, it leaves nothing behind.
const EscortedGpu& escortGpu(int device, const Settings& settings, const DeviceStagingPlan& plan);

// The escort of the calling thread's current GPU, if it has one. No CUDA call unless anyGpuEscorted().
escort::Escort* currentEscort();
bool anyGpuEscorted() noexcept;

}  // namespace hushring::nccl
