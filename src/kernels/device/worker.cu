// The worker kernel: each group of each block takes jobs from the mailbox until it may leave.
#include "kernels/device/arithmetic.cuh"
#include "kernels/device/chacha_poly.cuh"
#include "kernels/device/gcm.cuh"
#include "kernels/device/hear/passes.cuh"
#include "kernels/device/job_fetcher.cuh"
#include "kernels/device/worker.h"

#if !defined(HUSHRING_GHASH_TABLE) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1303
#include "kernels/device/ghash_clmad.cuh"
using Ghash = hushring::device::ClmadGhash;
#else
#include "kernels/device/ghash_table.cuh"
using Ghash = hushring::device::TableGhash;
#endif

namespace hushring {
namespace device {

struct SharedMemory {
  Aes::Table aes;
  union {
    GroupGcm<Ghash> gcm;
    GroupChaChaPoly chacha;
    GroupHear<Ghash> hear;
  } groups[kGroupsPerBlock];
  struct {  // together, so that one register addresses both
    Job job;
    uint64_t number;
  } taken[kGroupsPerBlock];
  bool stays;
};
static_assert(sizeof(SharedMemory) <= 99 << 10, "the most that a block may have on every supported GPU");

__global__ void __launch_bounds__(kBlockThreads, 1)
    worker(const __grid_constant__ WorkerMemory memory, const __grid_constant__ WorkerExit exit) {
  extern __shared__ SharedMemory shared[];
  const JobFetcher fetcher(memory, exit);
  if (threadIdx.x == 0) shared->stays = fetcher.tryToStay();
  const Aes aes = Aes::setUp<kBlockThreads>(shared->aes);  // synchronises the block
  // The shuffle tells the compiler that the index is warp-uniform, so values derived from it use uniform registers.
  const unsigned group = __shfl_sync(~0U, Group::index(), 0);
  GroupGcm<Ghash>& gcm = shared->groups[group].gcm;
  Job& job = shared->taken[group].job;
  uint64_t& number = shared->taken[group].number;

  for (;;) {
    if (Group::leads()) number = shared->stays ? fetcher.take() : kNoJob;
    Group::sync();
    if (number == kNoJob) break;
    fetcher.fetch(number, job);
    Group::sync();
    if (job.cancelled) {
      // only reported as finished
    } else if (job.kind == Job::kWipeKey) {
      wipeKey(memory.keys[job.key]);
    } else if (job.kind == Job::kArithmetic) {
      GroupArithmetic(job).run();
    } else if (job.kind >= Job::kFindExponents) {
      shared->groups[group].hear.run(aes, job, memory);
    } else if (job.kind >= Job::kSealChaCha) {
      shared->groups[group].chacha.run(job, memory);
    } else {
      gcm.run(aes, job, memory);
    }
    Group::sync();
    if (job.kind >= Job::kFindExponents) {
      shared->groups[group].hear.wipe(job.pass.format);
    } else if (job.kind >= Job::kSealChaCha) {
      shared->groups[group].chacha.wipe();
    } else {
      gcm.wipe();
    }
    if (Group::leads()) fetcher.finish(number);
  }
  if (Group::leads()) fetcher.leave(shared->stays);
}

}  // namespace device

cudaError_t loadWorkerKernel() {
  return cudaFuncSetAttribute(device::worker, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              sizeof(device::SharedMemory));
}

cudaError_t launchWorkerKernel(const WorkerMemory& memory, const WorkerExit& exit, unsigned blocks,
                               cudaStream_t stream) {
  void* arguments[] = {const_cast<WorkerMemory*>(&memory), const_cast<WorkerExit*>(&exit)};
  return cudaLaunchKernel(reinterpret_cast<const void*>(device::worker), blocks, kBlockThreads, arguments,
                          sizeof(device::SharedMemory), stream);
}

size_t workerSharedBytes() { return sizeof(device::SharedMemory); }

const char* ghashForm() { return Ghash::kName; }

}  // namespace hushring
