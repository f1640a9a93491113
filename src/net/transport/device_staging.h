// Staging in a GPU's memory, as a fabric needs to know it. No code here calls CUDA, or touches that memory.
#pragma once

#include "base/bytes.h"
#include "net/transport/tcp/interfaces.h"

namespace hushring {

struct DeviceStaging {
  Bytes memory;     // whole pages, at the GPU's address; it holds only ciphertext
  int dmaBuf = -1;  // a descriptor for all of it, if the driver gives one
  // Whether a kernel may not yet see what a NIC has reported as written, until the NIC has read from the GPU.
  bool needsFlush = true;
  std::string pciPath;  // the GPU's; empty if its distance from a NIC is not to count

  // Whether the NIC shares a PCIe switch with the GPU, which is where NCCL uses GPUDirect, or either's place is
  // unknown. Through a CPU, transfers between two devices are slow or fail.
  bool suits(const Interface& nic) const;
};

// What a transport wants of each GPU. By default, nothing.
struct DeviceStagingPlan {
  size_t slots = 0;
  std::vector<Interface> nics;  // those that may take a GPU's memory
  bool anyDistance = false, alwaysFlush = false;

  // Zero if none of the NICs suits a GPU there.
  size_t operator()(const std::string& gpuPciPath) const;
  // With the plan's last two fields applied.
  DeviceStaging adjust(DeviceStaging staging) const;
};

// For a NIC that suits the staging and cannot register it. Only the first call is a warning.
void noteOfPinnedStaging(std::string_view nic, std::string_view why) noexcept;

}  // namespace hushring
