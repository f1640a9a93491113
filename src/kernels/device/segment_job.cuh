// One segment of a job that seals or opens: where its parts lie, and its nonce.
#pragma once

#include "kernels/device/group.cuh"

namespace hushring::device {

// Everything is worked out at each use, from the job in shared memory, which spares registers.
struct SegmentJob {
  const Job& job;
  const WorkerMemory& memory;
  unsigned index;  // in the job

  __device__ unsigned bytes() const { return min(rest(), unsigned{kSegmentBytes}); }
  __device__ uint8_t* plain() const { return job.plain + index * unsigned{kSegmentBytes}; }
  __device__ uint8_t* text() const { return stagingSlot(kSlotTextOffset); }
  __device__ uint4* tag() const { return vectors(stagingSlot(kSlotTagOffset)); }

  // In memory order.
  __device__ uint3 nonce(const uint32_t (&iv)[3]) const {
    const uint32_t position = (job.position & (rest() == bytes() ? ~0U : ~kLastSegmentBit)) + index;
    return {iv[0] ^ swapBytes(job.message >> 32), iv[1] ^ swapBytes(job.message), iv[2] ^ swapBytes(position)};
  }

  __device__ void reportForgery() const { storeRelaxed(&memory.faults[job.ticket], kForgedFault); }

 private:
  __device__ unsigned rest() const { return job.bytes - index * unsigned{kSegmentBytes}; }
  __device__ uint8_t* stagingSlot(size_t offset) const {
    return (job.stagedOnDevice ? memory.deviceStaging : memory.staging) + job.stagingSlots[index] * kStagingSlotBytes +
           offset;
  }
};

}  // namespace hushring::device
