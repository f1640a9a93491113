#include "gpu/escort/hazards/rank.h"

#include <unistd.h>

#include <cstdio>
#include <thread>

#include "gpu/escort/hazards/kernels.h"

namespace hazards {
namespace {

int input(int rank, size_t i) { return static_cast<int>(i) * 7 + rank * 13 + 1; }

}  // namespace

void failed(const char* file, int line, const char* what) {
  std::fflush(stdout);
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
  _exit(1);
}

int* allocateBuffer() {
  void* buffer = nullptr;
  OK(cudaMalloc(&buffer, kBytes));
  return static_cast<int*>(buffer);
}

void Rank::setUp() {
  OK(cudaSetDevice(rank % ranksPerNode));
  createWorld();
  allocate();
}

void Rank::allocate() {
  for (cudaStream_t* each : {&stream, &otherStream}) OK(cudaStreamCreateWithFlags(each, cudaStreamNonBlocking));
  for (int** buffer : {&in, &out, &otherOut}) *buffer = allocateBuffer();
  std::vector<int> values(kCount);
  for (size_t i = 0; i < kCount; ++i) values[i] = input(rank, i);
  OK(cudaMemcpy(in, values.data(), kBytes, cudaMemcpyHostToDevice));
  launchKernel(stream);
  OK(cudaDeviceSynchronize());
}

void Rank::tearDown() {
  if (comms.empty()) return;
  OK(cudaDeviceSynchronize());
  barrier();
  for (; !comms.empty(); comms.pop_back()) OK(ncclCommDestroy(comms.back()));
}

void Rank::barrier() {
  ++shared.arrivals;
  ++barriers;
  while (shared.arrivals < barriers * ranks) usleep(500);
}

const ncclUniqueId& Rank::newId() {
  if (rank == 0) OK(ncclGetUniqueId(&shared.id));
  barrier();
  return shared.id;
}

void Rank::createWorld() {
  OK(ncclCommInitRank(&world, ranks, newId(), rank));
  comms.push_back(world);
}

ncclComm_t Rank::split(int color) {
  OK(ncclCommSplit(world, color, rank, &comms.emplace_back(), nullptr));
  return comms.back();
}

void Rank::warmUp(const Step& enqueue) {
  enqueue();
  OK(cudaDeviceSynchronize());
  for (int* buffer : {out, otherOut}) OK(cudaMemset(buffer, 0, kBytes));
  OK(cudaDeviceSynchronize());
  barrier();
}

void Rank::start(int lateRank, const Step& enqueue) {
  warmUp(enqueue);
  if (rank == lateRank) std::this_thread::sleep_for(kLateness);
  enqueue();
}

void Rank::startAllreduce() {
  start(ranks - 1, [&] { allreduce(); });
}

void Rank::allreduce(ncclComm_t comm, int* to, cudaStream_t on) const {
  OK(ncclAllReduce(in, to, kCount, ncclInt, ncclSum, comm, on));
}

void Rank::send(const int* from, int peer, ncclComm_t comm) const {
  OK(ncclSend(from, kCount, ncclInt, peer, comm, stream));
}

void Rank::receive(int peer, ncclComm_t comm) const { OK(ncclRecv(out, kCount, ncclInt, peer, comm, stream)); }

void Rank::broadcast() const { OK(ncclBroadcast(in, out, kCount, ncclInt, 0, world, stream)); }

void Rank::expect(const int* buffer, cudaStream_t on, int first, int end) const {
  std::vector<int> result(kCount), sums(kCount);
  OK(cudaMemcpyAsync(result.data(), buffer, kBytes, cudaMemcpyDeviceToHost, on));
  OK(cudaStreamSynchronize(on));
  for (int source = first; source < end; ++source) {
    for (size_t i = 0; i < kCount; ++i) sums[i] += input(source, i);
  }
  CHECK(result == sums);
}

void Rank::syncAndExpectSum() const {
  OK(cudaStreamSynchronize(stream));
  copyAndExpectSum();
}

}  // namespace hazards
