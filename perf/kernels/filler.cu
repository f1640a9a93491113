#include "filler.h"
#include "kernels/cuda_handles.h"
#include "kernels/device/ptx.cuh"

namespace hushring {
namespace {

constexpr int kBytesLeft = 32 << 10;

__global__ void filler(helper::StandInFlags* flags, uint64_t timeout) {
  if (threadIdx.x == 0) atomicAdd(&flags->started, 1);
  __threadfence_system();
  const uint64_t start = device::nanoseconds();
  while (!device::loadAcquire(&flags->released) && device::nanoseconds() - start < timeout) __nanosleep(100'000);
}

}  // namespace

unsigned launchFiller(cudaStream_t stream, helper::StandInFlags& flags, std::chrono::nanoseconds timeout) {
  cudaDeviceProp gpu{};
  checkCuda(cudaGetDeviceProperties(&gpu, 0), "cudaGetDeviceProperties");
  const int bytes = static_cast<int>(gpu.sharedMemPerBlockOptin) - kBytesLeft;
  checkCuda(cudaFuncSetAttribute(filler, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "sizing the filler");
  filler<<<gpu.multiProcessorCount, 128, bytes, stream>>>(&flags, timeout.count());
  checkCuda(cudaGetLastError(), "launching the filler");
  return gpu.multiProcessorCount;
}

}  // namespace hushring
