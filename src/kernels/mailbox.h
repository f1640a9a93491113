// The host's side of the ring of jobs in pinned memory. device/job_fetcher.cuh is the worker's side.
#pragma once

#include <atomic>
#include <span>

#include "kernels/device/worker.h"
#include "kernels/device_engine.h"

namespace hushring {

// An entry is reused only when its job and every earlier one have finished, whoever has polled for them. Callers
// serialise all methods except hasStarted, hasFinished and haveFinished.
class Mailbox {
 public:
  // Holds at least so many unfinished jobs.
  explicit Mailbox(size_t jobs);

  // Fills in where the ring is.
  void describe(WorkerMemory& memory) const;

  // The number that the next job gets.
  uint64_t posted() const { return cursors_.posted; }
  // Whether so many jobs may be posted.
  bool hasRoom(size_t jobs);
  // Calls fill(entry, i) for each i below `jobs`, in order. It must set the whole entry.
  template <class Fill>
  void post(size_t jobs, Fill fill) {
    Job* const ring = ring_.get();
    const uint64_t first = cursors_.posted, mask = size_ - 1;
    for (size_t i = 0; i < jobs; ++i) fill(ring[(first + i) & mask], i);
    std::atomic_ref(doorbell_[0].posted).store(cursors_.posted = first + jobs, std::memory_order_release);
  }
  void post(std::span<const Job> jobs) {
    post(jobs.size(), [&](Job& entry, size_t i) { entry = jobs[i]; });
  }
  MailboxActivity activity();

  bool hasStarted(uint64_t job) const { return progress(job) >= startedMark(job); }
  bool hasFinished(uint64_t job) const { return progress(job) >= finishedMark(job); }
  bool haveFinished(uint64_t first, uint64_t end) const;

  // From now on, a job that has not started never will.
  void cancel(uint64_t job);
  // Either none of jobs [first, end) will ever run, or this returns false and all of them do.
  bool recall(uint64_t first, uint64_t end);

 private:
  struct alignas(64) Doorbell {
    uint64_t posted;
  };

  // Sequentially consistent, to order it after cancel()'s store. It also acquires a finished job's results.
  uint64_t progress(uint64_t job) const { return std::atomic_ref(progress_[job & (size_ - 1)].mark).load(); }

  size_t size_;  // a power of two
  PinnedMemory<Doorbell> doorbell_;
  PinnedMemory<Job> ring_;
  PinnedMemory<Progress> progress_;
  MailboxActivity cursors_;  // `claimed` and `finished` lag until someone asks
};

}  // namespace hushring
