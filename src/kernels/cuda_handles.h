// The CUDA runtime's errors as exceptions, and owners for its resources.
#pragma once

#include <cuda_runtime_api.h>

#include <cstring>
#include <memory>
#include <type_traits>

#include "base/error.h"

namespace hushring {

// Throws Error::kCuda, naming `what`, unless `status` is success.
inline void checkCuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so that a later check does not find it again
  throw Error(Error::kCuda, what, ": ", cudaGetErrorString(status), " (", cudaGetErrorName(status), ")");
}

// Makes `device` the calling thread's GPU until the end of the scope.
class CudaDeviceGuard {
 public:
  explicit CudaDeviceGuard(int device) : device_(device) {
    checkCuda(cudaGetDevice(&previous_), "cudaGetDevice");
    if (previous_ != device_) checkCuda(cudaSetDevice(device_), "cudaSetDevice");
  }
  CudaDeviceGuard(const CudaDeviceGuard&) = delete;
  CudaDeviceGuard& operator=(const CudaDeviceGuard&) = delete;
  ~CudaDeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

// Lets the calling thread allocate and synchronise while a graph is being captured, without spoiling the capture.
class RelaxedCaptureGuard {
 public:
  RelaxedCaptureGuard() { checkCuda(cudaThreadExchangeStreamCaptureMode(&mode_), "relaxing the capture mode"); }
  RelaxedCaptureGuard(const RelaxedCaptureGuard&) = delete;
  RelaxedCaptureGuard& operator=(const RelaxedCaptureGuard&) = delete;
  ~RelaxedCaptureGuard() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Ignores failure, which means that the device is lost or the runtime is unloading.
template <auto kRelease>
struct CudaRelease {
  template <class T>
  void operator()(T* resource) const noexcept {
    auto mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    kRelease(resource);
    cudaThreadExchangeStreamCaptureMode(&mode);
  }
};

using CudaStream = std::unique_ptr<CUstream_st, CudaRelease<cudaStreamDestroy>>;
using CudaEvent = std::unique_ptr<CUevent_st, CudaRelease<cudaEventDestroy>>;
// Freeing either kind of memory waits for every kernel on the device.
template <class T>
using PinnedMemory = std::unique_ptr<T[], CudaRelease<cudaFreeHost>>;
template <class T>
using DeviceMemory = std::unique_ptr<T[], CudaRelease<cudaFree>>;

// On the current device: non-blocking, and of the highest priority.
inline CudaStream makeUrgentStream() {
  int lowest = 0, highest = 0;
  checkCuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  checkCuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "creating a stream");
  return CudaStream(stream);
}

// For ordering only: it keeps no time.
inline CudaEvent makeEvent() {
  cudaEvent_t event = nullptr;
  checkCuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return CudaEvent(event);
}

// Later work on `waiter` runs after all that `first` holds now.
inline void order(cudaStream_t first, cudaStream_t waiter, cudaEvent_t scratch) {
  checkCuda(cudaEventRecord(scratch, first), "cudaEventRecord");
  checkCuda(cudaStreamWaitEvent(waiter, scratch), "cudaStreamWaitEvent");
}

// Zeroed, and at the same address for the host and every GPU.
template <class T>
PinnedMemory<T> allocatePinned(size_t count) {
  static_assert(std::is_trivially_destructible_v<T>);
  void* memory = nullptr;
  checkCuda(cudaHostAlloc(&memory, count * sizeof(T), cudaHostAllocMapped | cudaHostAllocPortable),
            concat("pinning ", count * sizeof(T), " bytes").c_str());
  std::memset(memory, 0, count * sizeof(T));
  return PinnedMemory<T>(static_cast<T*>(memory));
}

// On the current device, and not initialised.
template <class T>
DeviceMemory<T> allocateOnDevice(size_t count) {
  static_assert(std::is_trivially_destructible_v<T>);
  void* memory = nullptr;
  checkCuda(cudaMalloc(&memory, count * sizeof(T)),
            concat("allocating ", count * sizeof(T), " bytes on the GPU").c_str());
  return DeviceMemory<T>(static_cast<T*>(memory));
}

}  // namespace hushring
