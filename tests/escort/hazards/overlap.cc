// The peer joins a collective only after rank 0's unrelated work has finished, so the escort must not hold that up.
#include <array>

#include "kernels.h"
#include "scenario.h"

namespace hazards {
namespace {

void overlap(Rank& r, const Rank::Step& work) {
  r.warmUp([&] { r.allreduce(); });
  if (r.rank == 0) {
    r.allreduce();
    work();
    OK(cudaStreamSynchronize(r.otherStream));
  }
  r.barrier();
  if (r.rank != 0) r.allreduce();
  r.syncAndExpectSum();
}

void overlappingKernel(Rank& r) {
  overlap(r, [&] { launchKernel(r.otherStream); });
}

void overlappingCopy(Rank& r) {
  overlap(r, [&] { r.expect(r.in, r.otherStream, 0, 1); });
}

void overlappingStreams(Rank& r) {
  overlap(r, [] {
    std::array<cudaStream_t, 32> streams{};
    for (cudaStream_t& stream : streams) {
      OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
      launchKernel(stream);
    }
    for (cudaStream_t stream : streams) OK(cudaStreamSynchronize(stream));
    for (cudaStream_t stream : streams) OK(cudaStreamDestroy(stream));
  });
}

}  // namespace

Scenarios overlapScenarios() {
  return {
      {"one_queue_overlapping_kernel", overlappingKernel, {kOneQueue}},
      {"one_queue_overlapping_copy", overlappingCopy, {kOneQueue}},
      {"overlapping_streams", overlappingStreams},
  };
}

}  // namespace hazards
