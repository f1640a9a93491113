#include "kernels/device/ptx.cuh"
#include "kernels/escort/marker.h"

namespace hushring::escort {
namespace {

__global__ void marker(uint32_t* word, uint32_t value) { device::storeRelaxed(word, value); }

}  // namespace

cudaError_t launchMarker(cudaStream_t stream, uint32_t* word, uint32_t value) {
  void* arguments[] = {&word, &value};
  return cudaLaunchKernel(reinterpret_cast<const void*>(marker), 1, 1, arguments, 0, stream);
}

}  // namespace hushring::escort
