// Buffers that may be on a GPU. It uses the driver alone, so that a program without CUDA never starts it.
#pragma once

#include <cstddef>

namespace hushring::mpi {

inline constexpr int kHost = -1;

// The number of the GPU whose memory this is, or kHost.
int deviceOf(const void* pointer);

// Returns when the copy is done. The two must not overlap.
void copyBytes(void* to, const void* from, size_t bytes);

}  // namespace hushring::mpi
