// A kernel that spins on a flag, as NCCL's does. Unlike NCCL's, it gives up.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>

namespace hushring::helper {

// In pinned memory, and zero at first.
struct StandInFlags {
  uint32_t started;
  uint32_t released;  // set by the host
  uint32_t timedOut;
};

// In device memory, and zero at first. Once there is a question, the kernel stores its complement as the answer.
struct StandInWords {
  uint32_t question, answer;
};

// One thread, which spins until it is released or has run for `timeout`. `words` may be null. The first launch on a
// device loads the kernel, and may wait for the device.
void launchStandIn(cudaStream_t stream, StandInFlags& flags, StandInWords* words, std::chrono::nanoseconds timeout);

}  // namespace hushring::helper
