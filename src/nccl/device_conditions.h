// What must hold for the device engine to be safe under NCCL. Each check throws an Error that says what does not.
#pragma once

#include <optional>

#include "nccl/release.h"

namespace hushring::nccl {

// The escort leans on the order of NCCL's profiler events, which no release promises. `make compat` tests these.
inline constexpr int kOldestTestedMinor = 28, kNewestTestedMinor = 32;

void requireTestedRelease(const std::optional<NcclRelease>& release);

// NCCL 2.28 cuts a send over as many channels as it takes NICs to match the GPU's link to its CPU, and never compares
// the ranks' counts. With Grace's link, that count depends on whether the NICs take device pointers.
void requireSameChannelsOnBothEngines(const std::optional<NcclRelease>& release, bool onGrace);

// NCCL will call our profiler table and hand over device pointers, and launches will not block. No CUDA call.
void requireSuitableNccl(int abi);

// Checks the calling thread's current GPU, and returns its number.
int requireSuitableGpu();

// Sets NCCL_NET_GDR_LEVEL, which NCCL has yet to read, and logs what that overrides.
void askForDevicePointers();

}  // namespace hushring::nccl
