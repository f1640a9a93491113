#include "gpu/kernels/watcher.h"

namespace hushring::testing {
namespace {

constexpr unsigned kLineWords = 16;

// A thread for each line.
__global__ void watch(const volatile uint64_t* buffer, uint64_t blank, uint64_t* seen, volatile uint32_t* watching) {
  const unsigned first = threadIdx.x * kLineWords;
  *watching = 1;
  while (buffer[first + kLineWords - 1] == blank) {
  }
  __threadfence();
  uint64_t line[kLineWords];
  for (unsigned i = kLineWords; i-- > 0;) line[i] = buffer[first + i];
  for (unsigned i = 0; i < kLineWords; ++i) seen[first + i] = line[i];
}

}  // namespace

cudaError_t launchWatcher(const uint8_t* buffer, unsigned lines, uint64_t blank, uint8_t* seen, uint32_t* watching,
                          cudaStream_t stream) {
  watch<<<1, lines, 0, stream>>>(reinterpret_cast<const uint64_t*>(buffer), blank, reinterpret_cast<uint64_t*>(seen),
                                 watching);
  return cudaGetLastError();
}

}  // namespace hushring::testing
