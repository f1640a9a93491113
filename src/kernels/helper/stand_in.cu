#include <cstdio>

#include "kernels/cuda_handles.h"
#include "kernels/device/ptx.cuh"
#include "kernels/helper/stand_in.h"

namespace hushring::helper {
namespace {

// Polls as NCCL's kernels do: a word first, and then those before it. Returns the answer, or 0 while there is none.
// `complete` counts the words of the lines that have arrived.
__device__ uint32_t pollQuestion(const volatile StandInWords& words, unsigned& complete) {
  while (complete < StandInWords::kQuestionWords) {
    const unsigned end = min(complete + StandInWords::kLineWords, StandInWords::kQuestionWords);
    unsigned arrived = 0;
    for (unsigned i = end; i-- > complete; __threadfence()) {
      if (words.question[i] != 0) {
        ++arrived;
      } else if (arrived != 0) {
        return StandInWords::kOutOfOrder;
      }
    }
    if (complete + arrived != end) return 0;
    complete = end;
  }
  return StandInWords::kInOrder;
}

__global__ void standIn(volatile StandInFlags* flags, volatile StandInWords* words, uint64_t timeout) {
  // Never reached, like the printf in NCCL's kernels. The first kernel that contains a printf starts only on an idle
  // GPU, while the driver sets up its buffer. If NCCL's kernel were the first, it would wait for its worker to leave.
  if (!flags) printf("the stand-in has no flags\n");
  flags->started = 1;
  __threadfence_system();
  const uint64_t start = device::nanoseconds();
  unsigned complete = 0;
  for (bool answered = !words; !flags->released && !flags->timedOut; __nanosleep(1000)) {
    if (const uint32_t answer = answered ? 0 : pollQuestion(*words, complete)) {
      words->answer = answer;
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
