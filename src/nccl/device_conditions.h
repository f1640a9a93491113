// What must hold for the device engine to work under NCCL. Each check throws an Error that says what does not.
#pragma once

#include <optional>

#include "nccl/release.h"

namespace hushring::nccl {

// The newest release that `make compat` has passed. The choice of engine does not depend on it.
inline constexpr int kNewestTestedMinor = 32;

// NCCL 2.28 cuts a send over as many channels as it takes NICs to match the GPU's link to its CPU, and never compares
// the ranks' counts. With Grace's link, that count depends on whether the NICs take device pointers.
void requireSameChannelsOnBothEngines(const std::optional<NcclRelease>& release, bool onGrace);

// NCCL has the launch hook and will hand over device pointers, and launches will not block. No CUDA call.
void requireSuitableNccl(int abi);

// Whether NCCL is known to offer early completion on every receive that its kernel polls.
// This one does not throw.
bool marksPolledReceives(const std::optional<NcclRelease>& release);

// Checks the calling thread's current GPU, and returns its number.
int requireSuitableGpu();

// Sets NCCL_NET_GDR_LEVEL, which NCCL has yet to read, and logs what that overrides.
void askForDevicePointers();

}  // namespace hushring::nccl
