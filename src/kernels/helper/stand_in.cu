#include <cstdio>

#include "kernels/cuda_handles.h"
#include "kernels/device/ptx.cuh"
#include "kernels/helper/stand_in.h"

namespace hushring::helper {
namespace {

__global__ void standIn(volatile StandInFlags* flags, volatile StandInWords* words, uint64_t timeout) {
  // Never reached, like the printf in NCCL's kernels. The first kernel that contains a printf starts only on an idle
  // GPU, while the driver sets up its buffer. If NCCL's kernel were the first, it would wait for its worker to leave.
  if (!flags) printf("the stand-in has no flags\n");
  flags->started = 1;
  __threadfence_system();
  const uint64_t start = device::nanoseconds();
  for (bool answered = !words; !flags->released && !flags->timedOut; __nanosleep(1000)) {
    if (const uint32_t question = answered ? 0 : words->question) {
      words->answer = ~question;
      __threadfence_system();
      answered = true;
    }
    if (device::nanoseconds() - start > timeout) flags->timedOut = 1;
  }
}

}  // namespace

void launchStandIn(cudaStream_t stream, StandInFlags& flags, StandInWords* words, std::chrono::nanoseconds timeout) {
  standIn<<<1, 1, 0, stream>>>(&flags, words, timeout.count());
  checkCuda(cudaGetLastError(), "launching the stand-in for NCCL's kernel");
}

}  // namespace hushring::helper
