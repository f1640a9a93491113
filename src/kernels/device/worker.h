// What the host and the worker kernel share: the layout of jobs and keys, and the launch.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "crypto/segment.h"
#include "engine/reduce.h"
#include "kernels/device/hear/packed_format.h"

namespace hushring {

// A block is two groups. They share the AES tables and nothing else, so one computes while the other waits for PCIe.
inline constexpr unsigned kGroupThreads = 256;
inline constexpr unsigned kGroupsPerBlock = 2;
inline constexpr unsigned kBlockThreads = kGroupsPerBlock * kGroupThreads;
// A block takes all of a multiprocessor's registers, each communicator has a worker, and NCCL's kernels need room too.
// So by default all workers together keep at most this many full workers' blocks resident, plus one block each.
inline constexpr unsigned kWholeWorkers = 3;

// The inputs of an arithmetic job, whose result goes to Job::plain. With one operand, both pointers are the same.
struct Operands {
  const uint8_t *left, *right;
  Formula formula;
};

// The extra fields of a HEAR job. In such a job `message` is the operation, `bytes` the count of elements, and
// `position` the first element's index divided by hear::kBlockCodewords.
struct PassOperands {
  uint8_t *codewords, *tags;
  union {
    uint8_t* exponents;
    int64_t exponent;  // the caller's
  };
  PackedFormat format;
  uint16_t contributor;
  uint16_t hashKey;  // a key slot
};

// What a job may report on its ticket.
inline constexpr uint32_t kForgedFault = 1, kRefusedFault = 2;

// One group's share of the work. It is one cache line, so the worker fetches it in one round trip.
struct alignas(64) Job {
  enum Kind : uint8_t { kSeal, kOpen, kWipeKey, kArithmetic, kSealChaCha, kOpenChaCha, kFindExponents, kMask, kUnmask };

  uint8_t* plain;
  uint64_t message;
  uint32_t bytes;
  uint32_t position;  // the first segment's index, plus kLastSegmentBit if the job ends the message
  uint16_t key;       // a key slot
  uint16_t ticket;    // where to report a fault
  Kind kind;
  bool keyIsCached : 1, stagedOnDevice : 1;
  uint16_t cancelled;  // 0 or one of the values below: the one field that changes after posting
  union {
    uint16_t stagingSlots[kMaxChunkSegments];
    Operands operands;
    PassOperands pass;
  };
};
static_assert(sizeof(Job) == 64);

// A worker skips a job with either of the first two. With the last it reads the job again, until the host has decided.
inline constexpr uint16_t kCancelled = 1, kRecalled = 2, kBeingRecalled = 3;

// Jobs are numbered from 0 in 64 bits, which never wrap. A ring entry's progress word only rises, so a value from a
// later lap also says that this job has finished.
__host__ __device__ constexpr uint64_t startedMark(uint64_t job) { return 2 * job + 1; }
__host__ __device__ constexpr uint64_t finishedMark(uint64_t job) { return 2 * job + 2; }

// A ring entry's progress word. It has a cache line to itself, since GPU writes to one host line are serialised.
struct alignas(64) Progress {
  uint64_t mark;
};

// A key slot in pinned memory.
struct alignas(16) KeyMaterial {
  uint32_t key[8];
  uint32_t iv[3];
  uint32_t rounds;  // AES's, for a key of this size: 10 or 14
};

using RoundKeys = uint4[2][15];  // for each half of a warp, in the form that aes.cuh needs

struct alignas(16) KeySchedule {
  RoundKeys roundKeys;
  uint32_t iv[3];
  uint32_t rounds;
};

// A key slot in device memory. Only workers touch it. A ChaCha20 key's begins with its KeyMaterial instead.
struct CachedKey {
  KeySchedule schedule;
  uint4 powers[kGroupThreads];  // H^256 down to H^1, or half of HEAR's hash key
};

// The state through which groups claim jobs. It is in device memory, and shared by all workers.
struct alignas(16) Claims {
  uint64_t posted;    // the highest count that any group has read from the host
  uint64_t claimed;   // the next job to take
  uint32_t permits;   // signed: posted - claimed, less the groups that are trying for one
  uint32_t polling;   // 1 while a group reads the host's count
  uint32_t resident;  // groups that are on the GPU now
};

// The engine's memory, as a worker finds it.
struct WorkerMemory {
  // Pinned, and written by the host.
  const uint64_t* posted;
  const Job* ring;
  const KeyMaterial* keyMaterial;
  // Pinned, and written by workers.
  Progress* progress;  // for each ring entry
  uint32_t* faults;    // for each ticket
  uint8_t* staging;
  // On the device.
  uint8_t* deviceStaging;
  Claims* claims;
  CachedKey* keys;

  uint32_t ringMask;
};

// Where one communicator's launches stand, in pinned memory. They are numbered modulo 2^32.
struct alignas(16) LaunchWords {
  uint32_t reached;  // the newest launch whose turn has come in its stream
  uint32_t unused;
  // One store of the host's: in the low half the newest launch whose network operations have begun, and in the high
  // half the oldest that has one open.
  uint64_t operations;
};

__host__ __device__ constexpr bool comesAfter(uint32_t launch, uint32_t other) {
  return static_cast<int32_t>(launch - other) > 0;
}

// What a worker stores in WorkerExit::status as it starts, and as it leaves.
__host__ __device__ constexpr uint32_t runningStatus(uint32_t launch) { return 2 * launch + 1; }
__host__ __device__ constexpr uint32_t goneStatus(uint32_t launch) { return 2 * launch; }

// When a worker leaves, and what it reports. It leaves only with no job left that it knows of, so a ticket with one
// started job is always finished. docs/internals/escort.md has the table of conditions.
struct WorkerExit {
  const uint32_t* end = nullptr;       // leave once this is set
  const LaunchWords* words = nullptr;  // or else by what these say of `launch`
  uint32_t launch = 0;
  uint32_t budget = 0;             // if not 0, the resident blocks of all workers at which further ones give up
  uint64_t lingerNanoseconds = 0;  // or once no job has been claimed for so long; with `end`, 0 is never
  uint64_t briefNanoseconds = 0;   // the same while no operation of `launch` has begun, and no earlier one is open
  uint32_t* status = nullptr;      // if any, pinned
  uint32_t* departed = nullptr;    // if any, on the device: counts the groups, from zero and back to zero
  uint32_t* clear = nullptr;       // if any, with `departed`: the last group to leave zeroes it
};

// Loads the kernel on the current device and grants it its shared memory.
cudaError_t loadWorkerKernel();
cudaError_t launchWorkerKernel(const WorkerMemory& memory, const WorkerExit& exit, unsigned blocks,
                               cudaStream_t stream);

size_t workerSharedBytes();
// How this build multiplies in GHASH's field: "clmad" or "table".
const char* ghashForm();

}  // namespace hushring
