#include "plugin/devices.h"

#include <dlfcn.h>

#include <algorithm>

#include "base/bytes.h"
#include "base/text.h"
#include "nccl/variables.h"

namespace hushring::plugin {
namespace {

// Microseconds to seal and open a short message in kernels. It is the same on every rank, whatever its engine, since
// each chooses NCCL's algorithms by its own figure. With no figure from the NIC, NCCL's assumptions stand, as for its
// own.
constexpr float kOwnLatency = 25;

// A fallback for when /proc does not show the driver. NCCL uses this library too, so it is never closed.
unsigned gpusByNvml() {
  void* const nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!nvml) return 0;
  const auto init = reinterpret_cast<int (*)()>(dlsym(nvml, "nvmlInit_v2"));
  const auto count = reinterpret_cast<int (*)(unsigned*)>(dlsym(nvml, "nvmlDeviceGetCount_v2"));
  unsigned gpus = 0;
  return init && count && init() == 0 && count(&gpus) == 0 ? gpus : 0;
}

// Below 10 Gbit/s NCCL's search knows only channels of about 10 and 2. It fills a device between the two with slow
// channels, each of which takes a multiprocessor, and under 1 it finds none. So a share goes to the nearer step.
unsigned shareOf(unsigned megabits, unsigned ways) {
  constexpr unsigned kFastStep = 10'000, kSlowStep = 2'000, kGeometricMean = 4'472;
  if (ways == 1) return megabits;
  const unsigned share = megabits / ways;
  return share < kGeometricMean ? kSlowStep : std::max(share, kFastStep);
}

}  // namespace

unsigned gpusOfMachine(unsigned visibleGpus) { return visibleGpus ? visibleGpus : gpusByNvml(); }

unsigned wantedLeaders(const Settings& settings, unsigned visibleGpus) {
  if (settings.leaders) return settings.leaders;
  return std::clamp(gpusOfMachine(visibleGpus), 1U, kMaxLeaders);
}

std::vector<Device> devicesFor(const std::vector<Interface>& interfaces, unsigned leaders) {
  const unsigned ways = divideRoundingUp<unsigned>(leaders, interfaces.size());
  std::vector<Device> devices;
  for (unsigned part = 0; part < ways; ++part) {
    for (size_t index = 0; index < interfaces.size(); ++index) {
      const Interface& interface = interfaces[index];
      // NCCL merges devices of one name, its own networks' included. No interface has a slash in its name.
      devices.push_back({concat(nccl::kNetworkName, '-', interface.name, part ? concat('/', part) : ""),
                         interface.pciPath, shareOf(interface.megabits ? interface.megabits : kAssumedMegabits, ways),
                         index});
      Device& device = devices.back();
      device.latency = interface.latency > 0 ? interface.latency + kOwnLatency : 0;
      device.guid = interface.guid ? interface.guid : index;
      // NCCL gives devices of one guid and port a single budget. Both PCI functions of a dual-port card report port 1.
      const auto clashes = [&](const Device& other) { return other.guid == device.guid && other.port == device.port; };
      for (device.port = interface.port; std::ranges::count_if(devices, clashes) > 1;) ++device.port;
    }
  }
  return devices;
}

}  // namespace hushring::plugin
