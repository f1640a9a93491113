// The guard's part in the stats file and in the job's summary, which a job without NCCL or the C API has too.
#pragma once

#include <atomic>

#include "crypto/job_key.h"

namespace hushring::guard {

// For each covered call. Only the first in a process does anything.
void joinStats(const JobKey& key) noexcept;
// For a process that may have opened no covered socket, and have no key.
void recordStats() noexcept;
// For `_exit` too, by which the workers of Python's multiprocessing leave.
void reportAtExit() noexcept;
// Where no launcher has placed the ranks, the one that holds PyTorch's store counts as the first.
void noteStore();
// For the guard's thread.
void countPayload(std::atomic<uint64_t>& ofPeer, size_t bytes);

}  // namespace hushring::guard
