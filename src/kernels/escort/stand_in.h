// A kernel that does what NCCL's does to the GPU: it fills multiprocessors and spins. Unlike NCCL's, it gives up.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>

namespace hushring::escort {

// In pinned memory, and zero at first.
struct StandInFlags {
  uint32_t started;
  uint32_t released;  // set by the host
  uint32_t timedOut;
};

struct StandInShape {
  unsigned blocks = 1, threads = 1;
  unsigned sharedBytes = 0;
};

// Loads the kernel on the current device, and allows it so much shared memory. May wait for the device.
void prepareStandIn(unsigned sharedBytes);
void launchStandIn(cudaStream_t stream, StandInFlags& flags, StandInShape shape, std::chrono::nanoseconds timeout);

}  // namespace hushring::escort
