#include "nccl/device_conditions.h"

#include <cstdlib>

#include "base/log.h"
#include "base/settings.h"
#include "kernels/cuda_handles.h"
#include "nccl/variables.h"

namespace hushring::nccl {
namespace {

constexpr int kFirstAbiWithLaunchHook = 11;  // this ABI and the launch hook both came with NCCL 2.28
constexpr int kMinComputeCapability = 8;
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

void requireDevicePointers() {
  if (numberIn("NCCL_NET_GDR_READ") == 0) refuse("NCCL_NET_GDR_READ=0 keeps NCCL from handing over device pointers");
  // Any other level is about a NIC's reach, and is overridden.
  if (const std::string_view level = environmentValue("NCCL_NET_GDR_LEVEL"); level == "LOC" || level == "0") {
    refuse("NCCL_NET_GDR_LEVEL=", level, " keeps NCCL from handing over device pointers");
  }
}

}  // namespace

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
  requireDevicePointers();
  if (const NcclVariable level = gdrLevel();
      foreignEnvironmentPlugin() && environmentValue(level.name) != level.value) {
    refuse("an NCCL environment plugin could hide ", level.name, '=', level.value, "; set it before NCCL starts");
  }
}

bool marksPolledReceives(const std::optional<NcclRelease>& release) {
  return release && release->major == 2 && release->minor <= kNewestTestedMinor &&
         numberIn("NCCL_NET_OPTIONAL_RECV_COMPLETION").value_or(1) != 0;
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
