// The network devices that NCCL is offered.
#pragma once

#include "base/settings.h"
#include "net/transport/tcp/interfaces.h"

namespace hushring::plugin {

inline constexpr unsigned kAssumedMegabits = 10'000;

struct Device {
  std::string name, pciPath;
  unsigned megabits = kAssumedMegabits;
  size_t interface = 0;
  uint64_t guid = 0;
  int port = 0;
  float latency = 0;  // in microseconds
};

// In both, `visibleGpus` is 0 if unknown. Neither makes a CUDA call.
unsigned gpusOfMachine(unsigned visibleGpus);
// How many of the GPUs should lead under CollNet.
unsigned wantedLeaders(const Settings& settings, unsigned visibleGpus);

// NCCL makes at most one leader for each device, so the interfaces are split until there are enough.
std::vector<Device> devicesFor(const std::vector<Interface>& interfaces, unsigned leaders);

}  // namespace hushring::plugin
