// Jobs in which something is out of the ordinary: the memory, the peer's timing, a communicator or the data.
#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "gpu/escort/hazards/scenario.h"
#include "gpu/escort/hazards/taps.h"
#include "kernels/helper/shareable_memory.h"

namespace hazards {
namespace {

// The worker has long left when the data comes, and the copy keeps the sweeper from launching.
void veryLatePeer(Rank& r) {
  r.warmUp([&] { r.allreduce(); });
  if (r.rank == 1) std::this_thread::sleep_for(10 * kLateness);
  r.allreduce();
  r.copyAndExpectSum();
}

void registeredBuffers(Rank& r) {
  std::vector<void*> registrations;
  for (int* buffer : {r.in, r.out}) OK(ncclCommRegister(r.world, buffer, kBytes, &registrations.emplace_back()));
  r.start(0, [&] { r.broadcast(); });  // NCCL's tree would not use them
  r.copyAndExpectInputOf(0);
  r.startAllreduce();
  r.copyAndExpectSum();
  // ncclCommDestroy would withdraw them through connections that it has freed.
  for (void* registration : registrations) OK(ncclCommDeregister(r.world, registration));
}

// The helper cannot map it, so NCCL must go through its own.
void unshareableBuffer(Rank& r) {
  static const hushring::helper::ShareableMemory& memory = *new hushring::helper::ShareableMemory(2 * kBytes, 0);
  OK(cudaMemcpy(memory.data(), r.in, kBytes, cudaMemcpyDeviceToDevice));
  OK(cudaDeviceSynchronize());
  r.in = reinterpret_cast<int*>(memory.data());
  r.out = r.in + kCount;
  registeredBuffers(r);
}

// The ranks must still cut their collectives alike.
void unshareableOnOneRank(Rank& r) { r.rank == 0 ? unshareableBuffer(r) : registeredBuffers(r); }

// NCCL registers whole pages, and these buffers end inside one.
void raggedBuffers(Rank& r) {
  void* memory = nullptr;
  OK(cudaMalloc(&memory, 2 * kBytes + 100));
  OK(cudaMemcpy(memory, r.in, kBytes, cudaMemcpyDeviceToDevice));
  OK(cudaDeviceSynchronize());
  r.in = static_cast<int*>(memory);
  r.out = r.in + kCount + 16;
  registeredBuffers(r);
}

// NCCL 2.28 to 2.31 then drop the hook.
void afterFailedCommunicator(Rank& r) {
  r.warmUp([&] { r.allreduce(); });
  OK(setenv("NCCL_GRAPH_FILE", "/nonexistent", 1));
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t failing = nullptr;
  ncclResult_t status = ncclCommInitRankConfig(&failing, 1, id, 0, &config);
  for (; status == ncclInProgress; usleep(1000)) OK(ncclCommGetAsyncError(failing, &status));
  CHECK(status != ncclSuccess);
  ncclCommAbort(failing);
  r.startAllreduce();
  r.copyAndExpectSum();
}

// Neither NCCL's buffer nor the program's may change.
void flippedBit(Rank& r) {
  r.warmUp([&] { r.broadcast(); });
  const auto contents = [&](const void* buffer) {
    std::vector<uint8_t> bytes(kBytes);
    OK(cudaMemcpyAsync(bytes.data(), buffer, kBytes, cudaMemcpyDeviceToHost, r.otherStream));
    OK(cudaStreamSynchronize(r.otherStream));
    return bytes;
  };
  if (r.rank == 0) {
    flipBitsOnTheWire();
    r.barrier();
    r.broadcast();
  } else {
    takeFirstReceiveBuffer();
    r.broadcast();
    const void* posted = nullptr;
    while (!(posted = takeFirstReceiveBuffer())) usleep(1000);
    const std::vector<uint8_t> before = contents(posted);
    r.barrier();
    for (ncclResult_t status = ncclSuccess; status == ncclSuccess; usleep(1000)) {
      OK(ncclCommGetAsyncError(r.world, &status));
      CHECK(cudaStreamQuery(r.stream) == cudaErrorNotReady);
    }
    CHECK(contents(posted) == before && contents(r.out) == std::vector<uint8_t>(kBytes));
  }
  r.barrier();
  r.comms.clear();
  OK(ncclCommAbort(r.world));
  OK(cudaDeviceSynchronize());
}

}  // namespace

Scenarios mishapScenarios() {
  return {
      {"very_late_peer", veryLatePeer},
      {"legacy_allocator", registeredBuffers, {"NCCL_CUMEM_ENABLE=0"}},
      {"unshareable_buffer", unshareableBuffer},
      {"unshareable_on_one_rank", unshareableOnOneRank},
      {"ragged_buffers", raggedBuffers},
      {"after_failed_comm", afterFailedCommunicator},
      {"flipped_bit", flippedBit, {"NCCL_MAX_NCHANNELS=1"}},
  };
}

}  // namespace hazards
