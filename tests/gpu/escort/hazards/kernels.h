// The application's own kernels. They do nothing: only their launches matter.
#pragma once

#include <cuda_runtime_api.h>

namespace hazards {

void launchKernel(cudaStream_t stream);
void launchKernelThatIsNotLoaded(cudaStream_t stream);

}  // namespace hazards
