#include "gpu/escort/hazards/kernels.h"

namespace hazards {
namespace {

__global__ void loadedAtStart() {}
__global__ void loadedLate() {}

}  // namespace

void launchKernel(cudaStream_t stream) { loadedAtStart<<<1, 1, 0, stream>>>(); }
void launchKernelThatIsNotLoaded(cudaStream_t stream) { loadedLate<<<1, 1, 0, stream>>>(); }

}  // namespace hazards
