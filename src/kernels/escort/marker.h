// The kernel that tells a worker that its launch's turn has come, or in a graph that NCCL's kernel has ended.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace hushring::escort {

// One thread, which stores the value.
cudaError_t launchMarker(cudaStream_t stream, uint32_t* word, uint32_t value);

}  // namespace hushring::escort
