// A kernel that polls a receive buffer as NCCL's LL128 protocol does.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace hushring::testing {

// Waits for the last 8 bytes of each 128-byte line to differ from `blank`, and copies the line to `seen` at once. Sets
// `watching` first.
cudaError_t launchWatcher(const uint8_t* buffer, unsigned lines, uint64_t blank, uint8_t* seen, uint32_t* watching,
                          cudaStream_t stream);

}  // namespace hushring::testing
