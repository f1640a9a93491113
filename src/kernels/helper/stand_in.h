// A kernel that spins on a flag, as NCCL's does. Unlike NCCL's, it gives up.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>

namespace hushring::helper {

// In pinned memory, and zero at first.
struct StandInFlags {
  uint32_t started;
  uint32_t released;  // set by the host
  uint32_t timedOut;
};

// In device memory, and zero at first. The question comes in lines of 128 bytes, as in NCCL's LL128, and its last line
// is short. No word of it is zero.
struct StandInWords {
  static constexpr unsigned kLineWords = 32, kQuestionWords = 8 * kLineWords + 6;
  static constexpr uint32_t kInOrder = 1, kOutOfOrder = 2;

  uint32_t question[kQuestionWords];
  // kOutOfOrder once a word has come before an earlier one of its line, and else kInOrder once all have come.
  uint32_t answer;
};

// One thread, which spins until it is released or has run for `timeout`. `words` may be null. The first launch on a
// device loads the kernel, and may wait for the device.
void launchStandIn(cudaStream_t stream, StandInFlags& flags, StandInWords* words, std::chrono::nanoseconds timeout);

}  // namespace hushring::helper
