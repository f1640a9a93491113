// NCCL's operations on pseudo-random data, with every byte of each result checked.
#pragma once

#include <cuda_runtime.h>
#include <nccl.h>

#include <array>
#include <chrono>
#include <stdexcept>
#include <string>
#include <vector>

namespace hushring::test {

inline constexpr size_t kBufferBytes = 18 << 20;
inline constexpr std::chrono::milliseconds kPause{2};

struct NcclError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void check(ncclResult_t result);
void check(cudaError_t result);

class Operations {
 public:
  // On the current device. The buffers last as long as the process.
  Operations();

  // allreduce, reduce, reducescatter: sums of 32-bit words, so `bytes` is rounded up to a multiple of 4.
  // marked: an allreduce of those, whose input and result a tap can recognise.
  // floats: an allreduce of float32 sums, likewise. fp8: one of maxima, in a type that CollNet declines.
  // allgather, broadcast, alltoall, sendrecv (to the next rank): any number of bytes.
  // gather, scatter, exchange (ncclAlltoAll): likewise, from NCCL 2.28.
  // In one group, with sizes of up to `bytes` that differ by rank: broadcasts and reduces, with each rank as a root,
  // and alltoallv. medley: an allreduce, an allgather, broadcasts and a sendrecv in one group. `bytes` is the size of
  // one rank's block. No two calls use the same data.
  void runAndCheck(const std::string& name, size_t bytes, ncclComm_t comm);

  std::array<void*, 2> buffers() const { return {input_, output_}; }

 private:
  void wait(ncclComm_t comm) const;

  cudaStream_t stream_ = nullptr;
  void *input_ = nullptr, *output_ = nullptr;
  uint32_t calls_ = 0;
};

}  // namespace hushring::test
