// The worker's side of the mailbox: finding a job, reporting on it, and leaving. mailbox.h is the host's side, and
// docs/internals/kernels.md argues the memory order. Only a group's leader runs this, unless noted.
#pragma once

#include <cstddef>

#include "kernels/device/group.cuh"

namespace hushring::device {

inline constexpr uint64_t kNoJob = ~uint64_t{0};
inline constexpr unsigned kNapNanoseconds = 128;
// Reading the end word crosses PCIe. Block 0 does it about once in this many naps, as do all other blocks together.
inline constexpr unsigned kTurnsBetweenEndChecks = 8;
// Time in which the GPU ran another process is not idleness, so a bound also takes this many checks.
inline constexpr unsigned kMinIdleChecks = 4;
// Added to WorkerExit::departed, besides the 1, by each group that leaves because the worker has ended.
inline constexpr uint32_t kSawTheEnd = 1 << 16;

// Reads of one line of host memory are served one at a time, a PCIe round trip each, and the jobs' own traffic queues
// behind them. So one group polls the host at a time, and the others watch device memory.
class JobFetcher {
 public:
  __device__ JobFetcher(const WorkerMemory& memory, const WorkerExit& exit) : memory_(memory), exit_(exit) {}

  // Called by one thread of each block. Returns false if the block should exit at once, to leave multiprocessors free.
  // Block 0 always stays, since other workers may exit sooner. A higher index gives up sooner, so on a crowded GPU a
  // worker gets about half of the remaining budget.
  __device__ bool tryToStay() const {
    const unsigned taken = atomicAdd(&memory_.claims->resident, kGroupsPerBlock) / kGroupsPerBlock;
    report(runningStatus(exit_.launch));
    return blockIdx.x == 0 || taken + blockIdx.x < (exit_.budget ? exit_.budget : kWholeWorkers * gridDim.x);
  }

  // Returns the number of the next job, now marked as started, or kNoJob when it is time to leave.
  __device__ uint64_t take() const {
    const uint64_t number = claim();
    if (number == kNoJob) return kNoJob;
    // The host sets `cancelled` and then reads this mark, so at least one of us sees the other. The fence also
    // acquires whatever the host, and NCCL's kernel before it, wrote before the job was posted.
    storeRelaxed(progressOf(number), startedMark(number));
    fenceSystemSequential();
    return number;
  }

  // For the whole group, after a barrier. Adjacent threads make it one read over PCIe.
  __device__ void fetch(uint64_t number, Job& job) const {
    const uint4* from = vectors(&memory_.ring[number & memory_.ringMask]);
    static_assert(offsetof(Job, cancelled) == 2 * sizeof(uint4) - sizeof(uint16_t));
    Group::forEachVector<Job>([&](unsigned i) {
      uint4 part;
      do part = loadRelaxed(from + i);
      while (i == 1 && part.w >> 16 == kBeingRecalled);
      vectors(&job)[i] = part;
    });
  }

  // After the group's barrier, which makes the fence cover every thread's loads and stores.
  __device__ void finish(uint64_t number) const {
    fenceSystem();
    storeRelaxed(progressOf(number), finishedMark(number));
  }

  __device__ void leave(bool sawTheEnd) const {
    report(goneStatus(exit_.launch));
    atomicSub(&memory_.claims->resident, 1);
    if (!exit_.departed) return;
    fenceDevice();  // every group's last look at the mailbox comes before the word is cleared
    if (atomicAdd(exit_.departed, sawTheEnd ? kSawTheEnd + 1 : 1) % kSawTheEnd != groups() - 1) return;
    storeRelaxed(exit_.departed, 0);
    if (!exit_.clear) return;
    fenceSystem();
    storeRelaxed(exit_.clear, 0);
  }

 private:
  enum class Verdict { kStay, kEnd, kYield };

  __device__ void report(uint32_t status) const {
    if (exit_.status && blockIdx.x == 0 && threadIdx.x == 0) storeRelaxed(exit_.status, status);
  }

  // `checks` counts those since a job was last claimed. A worker that yields takes no new job, however many come: the
  // next one has been sized for them.
  __device__ Verdict judge(bool checksNow, uint64_t quietSince, unsigned& checks) const {
    uint64_t bound = exit_.lingerNanoseconds;
    if (exit_.end || exit_.words) {
      if (!checksNow) return Verdict::kStay;
      if (exit_.end) {
        if (loadAcquire(exit_.end) != 0) return Verdict::kEnd;
      } else {
        const uint4 words = loadRelaxed(vectors(exit_.words));
        const uint32_t reached = words.x, begun = words.z, oldestOpen = words.w;
        if (comesAfter(reached, exit_.launch)) return Verdict::kYield;
        if (comesAfter(oldestOpen, exit_.launch)) {
          if (!comesAfter(exit_.launch, begun)) return Verdict::kEnd;
          bound = exit_.briefNanoseconds;
        }
      }
      if (bound == 0 || ++checks < kMinIdleChecks) return Verdict::kStay;
    }
    return nanoseconds() - quietSince >= bound ? Verdict::kEnd : Verdict::kStay;
  }

  __device__ static unsigned groups() { return gridDim.x * kGroupsPerBlock; }
  __device__ static unsigned long long* forAtomics(uint64_t& word) {
    return reinterpret_cast<unsigned long long*>(&word);
  }
  __device__ uint64_t* progressOf(uint64_t number) const { return &memory_.progress[number & memory_.ringMask].mark; }

  __device__ uint64_t claim() const {
    Claims& claims = *memory_.claims;
    uint64_t lastClaimed = kNoJob, quietSince = 0;
    unsigned checks = 0;
    unsigned turn = (blockIdx.x * kGroupsPerBlock + Group::index() + 1) * kTurnsBetweenEndChecks - 1;
    for (;; __nanosleep(kNapNanoseconds)) {
      uint64_t posted = loadRelaxed(&claims.posted);
      const uint64_t next = loadRelaxed(&claims.claimed);
      bool permitsLeft = static_cast<int>(loadRelaxed(&claims.permits)) > 0;
      const bool someonePolls = loadRelaxed(&claims.polling) != 0;
      const bool someoneLeft = exit_.departed && loadRelaxed(exit_.departed) >= kSawTheEnd;
      if (next != lastClaimed) lastClaimed = next, quietSince = nanoseconds(), checks = 0;
      if (++turn == (blockIdx.x == 0 ? kGroupsPerBlock : groups()) * kTurnsBetweenEndChecks) turn = 0;

      if (next >= posted) {
        const Verdict verdict = someoneLeft ? Verdict::kYield : judge(turn == 0, quietSince, checks);
        if (verdict == Verdict::kYield) return kNoJob;
        if (verdict == Verdict::kEnd) {
          posted = readPosted(posted);  // a job may have come just before the end
          if (next >= posted) return kNoJob;
        } else if (!someonePolls && atomicExch(&claims.polling, 1) == 0) {
          posted = readPosted(posted);
          storeRelaxed(&claims.polling, 0);
        }
        permitsLeft = true;  // any job that is known now is one that this group has just found
      }
      // A failed takePermit() lowers the count for a moment. If all groups tried without checking permitsLeft, the
      // count might never be seen above zero.
      if (next < posted && permitsLeft && takePermit()) return atomicAdd(forAtomics(claims.claimed), 1);
    }
  }

  // Takes a permit by atomic subtraction, which serves all idle groups at once when a chunk's jobs arrive together.
  // With compare-and-swap they would succeed one at a time, a round trip to L2 apart.
  __device__ bool takePermit() const {
    uint32_t* const permits = &memory_.claims->permits;
    if (static_cast<int>(atomicSub(permits, 1)) > 0) {
      fenceDevice();  // we may claim a job that a later permit announced, so chain the acquires
      return true;
    }
    atomicAdd(permits, 1);
    return false;
  }

  __device__ uint64_t readPosted(uint64_t known) const {
    const uint64_t posted = loadAcquire(memory_.posted);
    if (posted <= known) return known;
    fenceDevice();  // passes on what was acquired to the groups that only read the copy
    const uint64_t before = atomicMax(forAtomics(memory_.claims->posted), posted);
    if (posted > before) atomicAdd(&memory_.claims->permits, static_cast<uint32_t>(posted - before));
    return posted;
  }

  const WorkerMemory& memory_;
  const WorkerExit& exit_;
};

}  // namespace hushring::device
