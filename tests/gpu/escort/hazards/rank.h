// One process of a small NCCL job, with the steps that scenarios are written in.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <vector>

#define CHECK(condition) ((condition) ? void() : hazards::failed(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == 0)

namespace hazards {

[[noreturn]] void failed(const char* file, int line, const char* what);

inline constexpr size_t kCount = 4096;  // small enough for a sender to finish without its receiver, under LL too
inline constexpr size_t kBytes = kCount * sizeof(int);
inline constexpr std::chrono::milliseconds kLateness{150};

// The ranks' side channel, which involves neither CUDA nor NCCL.
struct Shared {
  ncclUniqueId id;
  std::atomic<int> arrivals;
};

struct Rank {
  using Step = std::function<void()>;

  int rank, ranks, ranksPerNode;
  Shared& shared;
  ncclComm_t world = nullptr;
  std::vector<ncclComm_t> comms;  // to destroy at the end
  cudaStream_t stream = nullptr, otherStream = nullptr;
  int *in = nullptr, *out = nullptr, *otherOut = nullptr;
  int barriers = 0;

  void setUp();
  void allocate();  // the streams and buffers, on the current GPU
  void tearDown();
  void barrier();
  const ncclUniqueId& newId();
  void createWorld();
  ncclComm_t split(int color = 0);

  // NCCL connects on first use, which waits for the peer. This gets that over with, and wipes the results.
  void warmUp(const Step& enqueue);
  // Warms up and runs `enqueue` again with one rank late. That second run is still pending on return.
  void start(int lateRank, const Step& enqueue);
  void startAllreduce();

  void allreduce(ncclComm_t comm, int* to, cudaStream_t on) const;
  void allreduce() const { allreduce(world, out, stream); }
  void send(const int* from, int peer, ncclComm_t comm) const;
  void receive(int peer, ncclComm_t comm) const;
  void broadcast() const;

  // Checks for the sum over ranks [first, end). The copy is to pageable memory, like PyTorch's .cpu().
  void expect(const int* buffer, cudaStream_t on, int first, int end) const;
  void copyAndExpectSum() const { expect(out, stream, 0, ranks); }
  void copyAndExpectInputOf(int source) const { expect(out, stream, source, source + 1); }
  void syncAndExpectSum() const;
};

int* allocateBuffer();

}  // namespace hazards
