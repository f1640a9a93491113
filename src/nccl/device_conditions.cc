#include "nccl/device_conditions.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "base/log.h"
#include "base/settings.h"
#include "kernels/cuda_handles.h"
#include "nccl/variables.h"

namespace hushring::nccl {
namespace {

constexpr int kFirstAbiWithLaunchHook = 11;  // this ABI and the launch hook both came with NCCL 2.28
constexpr int kMinComputeCapability = 8;
// The worker takes an eighth of the multiprocessors, and NCCL's blocks need the rest.
constexpr int kMinMultiprocessors = 16;
constexpr long long kMaxNcclBlocks = 64;
constexpr int kMinSharedKib = 99;  // what the worker's kernel is built to fit

template <class... Parts>
[[noreturn]] void refuse(const Parts&... reason) {
  throw Error(Error::kUsage, reason...);
}

// NCCL_NET_GDR_LEVEL may differ between ranks: each end of a connection chooses its own memory, and on a node with a
// rank on the host engine no device takes device pointers, at any level.
NcclVariable gdrLevel() {
  return {"NCCL_NET_GDR_LEVEL", "SYS", NcclVariable::kAfterInit,
          "the device engine takes device pointers wherever the NIC is"};
}

// Parses a variable as NCCL and CUDA do.
std::optional<long long> numberIn(const char* variable) {
  const char* const text =
      std::string_view(variable).starts_with("NCCL_") ? seenByNccl(variable) : std::getenv(variable);
  return text && *text ? std::optional(std::strtoll(text, nullptr, 0)) : std::nullopt;
}

bool inThisLibrary(const void* address) {
  Dl_info ours{}, theirs{};
  return dladdr(&kFirstAbiWithLaunchHook, &ours) && dladdr(address, &theirs) && ours.dli_fbase == theirs.dli_fbase;
}

// NCCL opens its one profiler only after it has asked which pointers we take, so this repeats its search. If that finds
// no library, NCCL looks in ours.
void requireOurProfiler() {
  const char* const variable = seenByNccl("NCCL_PROFILER_PLUGIN");
  const std::string name = variable ? variable : "";
  if (lowercase(name) == "none") refuse("NCCL_PROFILER_PLUGIN=none turns off the hook that launches the worker");

  std::vector<std::string> candidates = {name.empty() ? "libnccl-profiler.so" : name};
  if (!name.empty() && name.find('/') == std::string::npos) candidates.push_back("libnccl-profiler-" + name + ".so");
  for (const std::string& candidate : candidates) {
    const bool inProgram = lowercase(candidate) == "static_plugin";
    void* const library = dlopen(inProgram ? nullptr : candidate.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) continue;
    const bool ours = inThisLibrary(dlsym(library, "ncclProfiler_v5"));
    dlclose(library);
    if (ours) return;
    refuse("NCCL will load the profiler ", printable(candidate), " in place of the hook that launches the worker");
  }
}

void requireDevicePointers() {
  if (numberIn("NCCL_NET_GDR_READ") == 0) refuse("NCCL_NET_GDR_READ=0 keeps NCCL from handing over device pointers");
  // Any other level is about a NIC's reach, and is overridden.
  if (const std::string_view level = environmentValue("NCCL_NET_GDR_LEVEL"); level == "LOC" || level == "0") {
    refuse("NCCL_NET_GDR_LEVEL=", level, " keeps NCCL from handing over device pointers");
  }
}

// No block of NCCL's shares a multiprocessor with one of the worker's. In a graph the worker has no priority, so a
// kernel that fills the GPU may start first and wait for it for ever.
void requireRoomBesideNccl(int device, int multiprocessors) {
  for (const char* variable : {"NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS", "NCCL_MIN_CTAS", "NCCL_MIN_P2P_NCHANNELS"}) {
    const unsigned channels = std::clamp(numberIn(variable).value_or(1), 1LL, kMaxNcclBlocks);
    const auto blocks = static_cast<int>(std::bit_ceil(channels));  // as NCCL rounds for sends and receives
    if (blocks + multiprocessors / 8 <= multiprocessors) continue;
    refuse(variable, '=', environmentValue(variable), " lets NCCL launch ", blocks,
           " blocks, which leaves no room for the worker on the ", multiprocessors, " multiprocessors of GPU ", device);
  }
}

}  // namespace

void requireTestedRelease(const std::optional<NcclRelease>& release) {
  constexpr const char* kWayOut = " (HUSHRING_ENGINE=device skips this check)";
  if (!release) refuse("NCCL's release is unknown", kWayOut);
  if (release->major != 2 || release->minor < kOldestTestedMinor || release->minor > kNewestTestedMinor) {
    refuse("the device engine is tested on NCCL 2.", kOldestTestedMinor, " to 2.", kNewestTestedMinor, ", not ",
           *release, kWayOut);
  }
}

void requireSameChannelsOnBothEngines(const std::optional<NcclRelease>& release, bool onGrace) {
  if (!onGrace || !release || release->major != 2 || release->minor != 28) return;
  if (numberIn("NCCL_NCHANNELS_PER_NET_PEER").value_or(0) > 0) return;
  refuse("on Arm, NCCL 2.28 may cut sends differently for the two engines; set NCCL_NCHANNELS_PER_NET_PEER=2 on every ",
         "rank, or use NCCL 2.29 or later");
}

void requireSuitableNccl(int abi) {
  if (abi < kFirstAbiWithLaunchHook) refuse("the device engine needs NCCL 2.28 or later, and this one uses ABI v", abi);
  if (numberIn("CUDA_LAUNCH_BLOCKING").value_or(0) != 0) {
    refuse("CUDA_LAUNCH_BLOCKING keeps the worker from running beside NCCL's kernel");
  }
  requireOurProfiler();
  requireDevicePointers();
  if (const NcclVariable level = gdrLevel();
      foreignEnvironmentPlugin() && environmentValue(level.name) != level.value) {
    refuse("an NCCL environment plugin could hide ", level.name, '=', level.value, "; set it before NCCL starts");
  }
}

int requireSuitableGpu() {
  int device = 0;
  checkCuda(cudaGetDevice(&device), "no usable GPU");
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    checkCuda(cudaDeviceGetAttribute(&value, which, device), "no usable GPU");
    return value;
  };
  if (!attribute(cudaDevAttrGPUDirectRDMASupported)) {
    refuse("GPU ", device, " lacks GPUDirect RDMA, without which NCCL hands over no device pointers");
  }
  if (attribute(cudaDevAttrComputeCapabilityMajor) < kMinComputeCapability) {
    refuse("GPU ", device, " is older than compute capability ", kMinComputeCapability, ".0");
  }
  const int found = attribute(cudaDevAttrMultiProcessorCount);
  if (found < kMinMultiprocessors) {
    refuse("GPU ", device, " has ", found, " multiprocessors, and NCCL and the worker need ", kMinMultiprocessors);
  }
  requireRoomBesideNccl(device, found);
  if (const int kib = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) >> 10; kib < kMinSharedKib) {
    refuse("GPU ", device, " gives a block ", kib, " KiB of shared memory, and the worker needs ", kMinSharedKib);
  }
  return device;
}

void askForDevicePointers() {
  const NcclVariable level = gdrLevel();
  if (const std::string note = level.describeOverride(); !note.empty()) logWarning(note);
  setVariable(level.name, level.value);
}

}  // namespace hushring::nccl
