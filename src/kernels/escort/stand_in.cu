#include <cstdio>

#include "kernels/cuda_handles.h"
#include "kernels/escort/stand_in.h"

namespace hushring::escort {
namespace {

__device__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void standIn(volatile StandInFlags* flags, uint64_t timeout) {
  // Never reached, like the printf in NCCL's kernels. The first kernel that contains a printf starts only on an idle
  // GPU, while the driver sets up its buffer. If NCCL's kernel were the first, it would wait for its own worker.
  if (!flags) printf("the stand-in has no flags\n");
  if (threadIdx.x == 0) {
    flags->started = 1;
    __threadfence_system();
    const uint64_t start = nanoseconds();
    while (!flags->released && !flags->timedOut) {
      if (nanoseconds() - start > timeout) flags->timedOut = 1;
      __nanosleep(1000);
    }
  }
  __syncthreads();  // keeps the other threads resident meanwhile
}

}  // namespace

void prepareStandIn(unsigned sharedBytes) {
  checkCuda(cudaFuncSetAttribute(standIn, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(sharedBytes)),
            "loading the rehearsal's kernel");
}

void launchStandIn(cudaStream_t stream, StandInFlags& flags, StandInShape shape, std::chrono::nanoseconds timeout) {
  standIn<<<shape.blocks, shape.threads, shape.sharedBytes, stream>>>(&flags, timeout.count());
  checkCuda(cudaGetLastError(), "launching the rehearsal's kernel");
}

}  // namespace hushring::escort
