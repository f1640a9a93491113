// The worker's side of the mailbox: finding a job, reporting on it, and leaving. mailbox.h is the host's side, and
// docs/kernels.md argues the memory order. Only a group's leader runs this.
#pragma once

#include "kernels/group.cuh"

namespace hushring::device {

inline constexpr uint64_t kNoJob = ~uint64_t{0};
inline constexpr unsigned kNapNanoseconds = 128;

class Claimant {
 public:
  __device__ Claimant(const WorkerMemory& memory, const WorkerExit& exit) : memory_(memory), exit_(exit) {}

  // Copies the next job that has not been cancelled and returns its number, or kNoJob when it is time to leave.
  __device__ uint64_t take(Job& job) const {
    for (;;) {
      const uint64_t number = claim();
      if (number == kNoJob) return kNoJob;
      // The host sets `cancelled` and then reads this mark, so at least one of us sees the other. The fence also
      // acquires whatever the host, and NCCL's kernel before it, wrote before the job was posted.
      storeRelaxed(&memory_.progress[number & memory_.ringMask], startedMark(number));
      fenceSystemSequential();
      const uint4* from = vectors(&memory_.ring[number & memory_.ringMask]);
      const uint4 parts[] = {loadRelaxed(from), loadRelaxed(from + 1), loadRelaxed(from + 2), loadRelaxed(from + 3)};
      memcpy(&job, parts, sizeof job);
      if (!job.cancelled) return number;
      finish(number);
    }
  }

  // After the group's barrier, which makes the fence cover every thread's loads and stores.
  __device__ void finish(uint64_t number) const {
    fenceSystem();
    storeRelaxed(&memory_.progress[number & memory_.ringMask], finishedMark(number));
  }

  __device__ void leave() const {
    atomicAdd(&memory_.claims->departures, 1);
    if (!exit_.clear) return;
    fenceSystem();  // every group's last look at the word comes before it is cleared
    if (atomicInc(exit_.departed, groups() - 1) != groups() - 1) return;
    fenceSystem();
    storeRelaxed(exit_.clear, 0);
  }

 private:
  __device__ static unsigned groups() { return gridDim.x * kGroupsPerBlock; }
  __device__ static unsigned long long* forAtomics(uint64_t& word) {
    return reinterpret_cast<unsigned long long*>(&word);
  }

  // Idle groups watch a copy of the host's count in device memory and take turns at refreshing it, so PCIe carries
  // about as much polling for a large grid as for a small one. Each has its own turns and relies on no other.
  __device__ uint64_t claim() const {
    Claims& claims = *memory_.claims;
    uint64_t lastClaimed = kNoJob, quietSince = 0;
    uint32_t lastDepartures = 0;
    for (unsigned turn = blockIdx.x * kGroupsPerBlock + Group::index();; __nanosleep(kNapNanoseconds)) {
      const uint4 counts = loadRelaxed(vectors(&claims.posted));
      const uint32_t departures = loadRelaxed(&claims.departures);
      uint64_t posted = lowHalf(counts), next = highHalf(counts);

      const bool justArrived = lastClaimed == kNoJob;
      if (next != lastClaimed) lastClaimed = next, quietSince = nanoseconds();
      // One group's leaving is a hint that the others' end has come too.
      const bool hinted = departures != lastDepartures;
      lastDepartures = departures;
      if (++turn == groups()) turn = 0;

      bool mayLeave = false;
      if (next >= posted && (turn == 0 || justArrived || hinted)) {
        posted = readPosted(posted);
        mayLeave = next >= posted &&
                   (exit_.end ? loadAcquire(exit_.end) != 0 : nanoseconds() - quietSince >= exit_.lingerNanoseconds);
        if (mayLeave) posted = readPosted(posted);  // a job may have come just before the end
      }
      while (next < posted) {
        const uint64_t found = atomicCAS(forAtomics(claims.claimed), next, next + 1);
        if (found == next) return next;
        next = found;
      }
      if (mayLeave) return kNoJob;
    }
  }

  __device__ uint64_t readPosted(uint64_t known) const {
    const uint64_t posted = loadAcquire(memory_.posted);
    if (posted > known) {
      fenceDevice();  // passes on what was acquired to the groups that only read the copy
      atomicMax(forAtomics(memory_.claims->posted), posted);
    }
    return posted;
  }

  const WorkerMemory& memory_;
  const WorkerExit& exit_;
};

}  // namespace hushring::device
