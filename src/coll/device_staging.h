// Hands a GPU's staging from the kernels' side to the network's, neither of which knows the other.
#pragma once

#include "kernels/gpu_direct.h"
#include "net/transport/device_staging.h"

namespace hushring {

inline DeviceStaging stagingFor(const DeviceStagingPlan& plan, const GpuDirect& gpu) {
  return plan.adjust({gpu.memory(), gpu.dmaBuf(), gpu.needsFlush(), gpu.pciPath()});
}

}  // namespace hushring
