// Another thread blocks in the driver while this one is inside NCCL.
#include <algorithm>
#include <array>
#include <future>
#include <thread>
#include <utility>

#include "gpu/escort/hazards/scenario.h"
#include "gpu/escort/hazards/taps.h"

namespace hazards {
namespace {

using namespace std::chrono_literals;
using Buffers = std::array<int*, 8>;

// These are races, so a pass proves less than a stall.
void race(Rank& r, const std::function<void(Buffers&)>& disturb) {
  constexpr int kRounds = 12;
  r.warmUp([&] { r.allreduce(); });
  for (int round = 0; round < kRounds; ++round) {
    Buffers buffers{};
    std::ranges::generate(buffers, allocateBuffer);
    std::atomic<int> ready = 0;
    const auto meet = [&] {
      for (++ready; ready < 2;) std::this_thread::yield();
    };
    std::thread other([&] {
      meet();
      const auto until = std::chrono::steady_clock::now() + round * 10us;
      while (std::chrono::steady_clock::now() < until) continue;
      if (r.rank == 0) disturb(buffers);
    });
    meet();
    r.allreduce();
    other.join();
    r.syncAndExpectSum();
    for (int* buffer : buffers) OK(cudaFree(buffer));
  }
}

void threadCopies(Rank& r) {
  race(r, [&](Buffers& buffers) {
    int pageable = 0;
    for (const int* buffer : buffers) {
      OK(cudaMemcpyAsync(&pageable, buffer, sizeof pageable, cudaMemcpyDeviceToHost, r.stream));
      std::this_thread::sleep_for(20us);
    }
  });
}

template <int kFrees>
void threadFrees(Rank& r) {
  race(r, [](Buffers& buffers) {
    for (int i = 0; i < kFrees; ++i) {
      OK(cudaFree(std::exchange(buffers[i], nullptr)));
      std::this_thread::sleep_for(20us);
    }
  });
}

// As a thread that calls torch.cuda.empty_cache() in a loop.
void threadChurns(Rank& r) {
  r.warmUp([&] { r.allreduce(); });
  const std::jthread other([&](const std::stop_token& stop) {
    while (r.rank == 0 && !stop.stop_requested()) OK(cudaFree(allocateBuffer()));
  });
  for (int round = 0; round < 8; ++round) {
    r.allreduce();
    r.syncAndExpectSum();
  }
}

// No race: another thread's cudaFree begins at just these moments of rank 0's allreduce.
template <Moment... kMoments>
void freeAt(Rank& r) {
  r.warmUp([&] { r.allreduce(); });
  std::vector<std::future<void>> frees;
  for (const Moment moment : {kMoments...}) {
    if (r.rank != 0) break;
    onceAt(moment, [&frees, buffer = allocateBuffer()] {
      std::atomic<bool> running = false;
      frees.push_back(std::async(std::launch::async, [buffer, &running] {
        running = true;
        OK(cudaFree(buffer));
      }));
      while (!running) std::this_thread::yield();
      std::this_thread::sleep_for(kLateness);
    });
  }
  if (!hasHook()) reach(Moment::kBeforeLaunch);
  r.allreduce();
  if (!hasHook()) reach(Moment::kAfterLaunch);
  r.syncAndExpectSum();
  CHECK(r.rank != 0 || frees.size() == sizeof...(kMoments));
}

}  // namespace

Scenarios threadScenarios() {
  return {
      {"thread_copies", threadCopies},
      {"thread_frees_once", threadFrees<1>},
      {"thread_frees_many", threadFrees<8>},
      {"thread_churns", threadChurns},
      {"free_before_launch", freeAt<Moment::kBeforeLaunch>},
      {"free_after_launch", freeAt<Moment::kAfterLaunch>},
      {"free_before_and_after_launch", freeAt<Moment::kBeforeLaunch, Moment::kAfterLaunch>},
  };
}

}  // namespace hazards
