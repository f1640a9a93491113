// Staging in the GPU's own memory, and what a NIC needs to reach it.
#pragma once

#include <functional>

#include "base/file.h"
#include "kernels/cuda_handles.h"

namespace hushring {

// "/sys/devices/pci0000:15/.../0000:18:00.0", or empty if sysfs does not show the GPU.
std::string pciPathOf(int device);

class GpuDirect {
 public:
  // Gives the number of slots that a GPU at this PCI path should have.
  using Sizer = std::function<size_t(const std::string& pciPath)>;

  // On the current device, which is `device`. It has no memory if none is wanted, if the GPU lets no NIC in, or, with a
  // warning, if the GPU is full.
  GpuDirect(int device, const Sizer& sizer);

  // Zeroed, in whole pages.
  Bytes memory() const { return {memory_.get(), bytes_}; }
  // For all of it, or -1 if the driver has no DMA-BUF.
  int dmaBuf() const { return dmaBuf_.get(); }
  // Whether a kernel may not yet see what a NIC has reported as written.
  bool needsFlush() const { return needsFlush_; }
  const std::string& pciPath() const { return pciPath_; }

 private:
  const std::string pciPath_;
  DeviceMemory<uint8_t> memory_;
  size_t bytes_ = 0;
  Descriptor dmaBuf_;
  bool needsFlush_ = true;
};

}  // namespace hushring
