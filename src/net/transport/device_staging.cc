#include "net/transport/device_staging.h"

#include <algorithm>
#include <atomic>

#include "base/log.h"
#include "net/transport/discovery.h"

namespace hushring {

bool DeviceStaging::suits(const Interface& nic) const {
  if (pciPath.empty() || nic.pciPath.empty()) return true;
  const std::vector<std::string_view> ours = split(pciPath, '/'), theirs = split(nic.pciPath, '/');
  return std::any_of(ours.begin(), std::ranges::mismatch(ours, theirs).in1, isPciAddress);
}

size_t DeviceStagingPlan::operator()(const std::string& gpuPciPath) const {
  const DeviceStaging place = adjust({.pciPath = gpuPciPath});
  return std::ranges::any_of(nics, [&](const Interface& nic) { return place.suits(nic); }) ? slots : 0;
}

DeviceStaging DeviceStagingPlan::adjust(DeviceStaging staging) const {
  if (anyDistance) staging.pciPath.clear();
  staging.needsFlush |= alwaysFlush;
  return staging;
}

void noteOfPinnedStaging(std::string_view nic, std::string_view why) noexcept {
  static std::atomic<bool> warned = false;
  logParts(warned.exchange(true) ? LogLevel::kInfo : LogLevel::kWarning,
           "staging in host memory, which is slower: ", nic,
           " cannot register the GPU's, by DMA-BUF or as peer memory (", why,
           "); use NVIDIA's open kernel modules or load nvidia_peermem, or set HUSHRING_STAGING=host");
}

}  // namespace hushring
