// The peer joins a collective only after rank 0's unrelated work has finished, so the escort must not hold that up.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>

#include "gpu/escort/hazards/kernels.h"
#include "gpu/escort/hazards/scenario.h"

namespace hazards {
namespace {

void overlap(Rank& r, const Rank::Step& work, int collectives = 1) {
  const auto enqueue = [&] {
    for (int i = 0; i < collectives; ++i) r.allreduce();
  };
  r.warmUp([&] { r.allreduce(); });
  if (r.rank == 0) {
    enqueue();
    work();
    OK(cudaStreamSynchronize(r.otherStream));
  }
  r.barrier();
  if (r.rank != 0) enqueue();
  r.syncAndExpectSum();
}

void overlappingKernel(Rank& r) {
  overlap(r, [&] { launchKernel(r.otherStream); });
}

void overlappingCopy(Rank& r) {
  overlap(r, [&] { r.expect(r.in, r.otherStream, 0, 1); });
}

template <int kCollectives>
void overlappingStreams(Rank& r) {
  const auto work = [] {
    std::array<cudaStream_t, 32> streams{};
    for (cudaStream_t& stream : streams) {
      OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
      launchKernel(stream);
    }
    // Streams that share a hardware queue with a waiting one stand still until the peer comes. Say so, and let it come.
    const auto running = [](cudaStream_t stream) { return cudaStreamQuery(stream) == cudaErrorNotReady; };
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
    while (std::ranges::any_of(streams, running) && std::chrono::steady_clock::now() < deadline) usleep(20'000);
    std::printf("held up %td of %zu streams\n", std::ranges::count_if(streams, running), streams.size());
    for (cudaStream_t stream : streams) OK(cudaStreamDestroy(stream));
  };
  overlap(r, work, kCollectives);
}

}  // namespace

Scenarios overlapScenarios() {
  return {
      {"one_queue_overlapping_kernel", overlappingKernel, {kOneQueue}},
      {"one_queue_overlapping_copy", overlappingCopy, {kOneQueue}},
      {"overlapping_streams", overlappingStreams<1>},
      {"overlapping_streams_two_queued", overlappingStreams<2>},
  };
}

}  // namespace hazards
