#include "nccl/nvlink.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "base/log.h"
#include "base/stats.h"

namespace hushring::nccl {
namespace {

// nvmlGpuFabricInfo_v2_t. NVML's header is not among the toolkit's core headers.
struct FabricInfo {
  static constexpr uint8_t kCompleted = 3;

  unsigned version = sizeof(FabricInfo) | 2 << 24;
  std::array<uint8_t, 16> cluster{};
  int status = 0;
  unsigned clique = 0;
  uint8_t state = 0;
  unsigned health = 0;
};

}  // namespace

// NCCL's own test: the NVSwitches of a single node complete too, but with a cluster id of zeros.
bool inNvlinkDomain() {
  void* const nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);  // NCCL uses it too, so it is never closed
  if (!nvml) return false;
  const auto init = reinterpret_cast<int (*)()>(dlsym(nvml, "nvmlInit_v2"));
  const auto count = reinterpret_cast<int (*)(unsigned*)>(dlsym(nvml, "nvmlDeviceGetCount_v2"));
  const auto device = reinterpret_cast<int (*)(unsigned, void**)>(dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2"));
  const auto fabric = reinterpret_cast<int (*)(void*, FabricInfo*)>(dlsym(nvml, "nvmlDeviceGetGpuFabricInfoV"));
  unsigned gpus = 0;
  if (!init || !count || !device || !fabric || init() != 0 || count(&gpus) != 0) return false;
  for (unsigned index = 0; index < gpus; ++index) {
    void* gpu = nullptr;
    FabricInfo info;
    if (device(index, &gpu) != 0 || fabric(gpu, &info) != 0 || info.state != FabricInfo::kCompleted) continue;
    if (std::ranges::any_of(info.cluster, [](uint8_t byte) { return byte != 0; })) return true;
  }
  return false;
}

std::string describeNvlink(const Settings& settings) {
  if (!settings.trustNvlink) {
    return "NVLink between the nodes of this rack is switched off, since it would carry plaintext, and their traffic "
           "takes the sealed network. If you trust the rack, set HUSHRING_NVLINK=trusted on every rank";
  }
  if (environmentValue("NCCL_MNNVL_ENABLE") == "0") {
    return "HUSHRING_NVLINK is trusted, but NCCL_MNNVL_ENABLE=0 keeps NVLink between nodes off; unset that";
  }
  return "HUSHRING_NVLINK is trusted, so NVLink between the nodes of a rack carries plaintext";
}

void noteNvlink(const Settings& settings) {
  if (!inNvlinkDomain()) return;
  if (settings.trustNvlink && environmentValue("NCCL_MNNVL_ENABLE") != "0") noteInClear("NVLink between nodes");
  const bool chosen = !environmentValue("HUSHRING_NVLINK").empty();
  logParts(chosen ? LogLevel::kInfo : LogLevel::kWarning, describeNvlink(settings));
}

}  // namespace hushring::nccl
