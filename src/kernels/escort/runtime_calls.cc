#include "kernels/escort/runtime_calls.h"

namespace hushring::escort {
namespace {

// Looked up through the CUDA runtime rather than linked, so that the library loads where there is no driver.
PFN_cuStreamWriteValue32_v11070 findWriteValue() {
  constexpr const char* kName = "cuStreamWriteValue32";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  checkCuda(cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableLegacyStream), kName);
#else
  checkCuda(cudaGetDriverEntryPoint(kName, &function, cudaEnableLegacyStream), kName);
#endif
  if (!function) throw Error(Error::kCuda, "the driver lacks ", kName);
  return reinterpret_cast<PFN_cuStreamWriteValue32_v11070>(function);
}

}  // namespace

RuntimeCalls::RuntimeCalls(DeviceEngine& engine)
    : engine_(engine), device_(engine.device()), writeValue_(findWriteValue()), sweeperStream_(makeUrgentStream()) {}

cudaStream_t RuntimeCalls::addStream() {
  const CudaDeviceGuard selected(device_);
  CudaStream stream = makeUrgentStream();
  const std::lock_guard lock(mutex_);
  return streams_.emplace_back(std::move(stream)).get();
}

cudaEvent_t RuntimeCalls::addEvent() {
  const CudaDeviceGuard selected(device_);
  CudaEvent event = makeEvent();
  const std::lock_guard lock(mutex_);
  return events_.emplace_back(std::move(event)).get();
}

std::optional<uint64_t> RuntimeCalls::captureOf(cudaStream_t stream) {
  const CudaDeviceGuard selected(device_);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  checkCuda(cudaStreamGetCaptureInfo(stream, &status, &id), "cudaStreamGetCaptureInfo");
  if (status == cudaStreamCaptureStatusNone) return std::nullopt;
  return id;
}

void RuntimeCalls::order(cudaStream_t first, cudaStream_t waiter, cudaEvent_t scratch) {
  const CudaDeviceGuard selected(device_);
  checkCuda(cudaEventRecord(scratch, first), "cudaEventRecord");
  checkCuda(cudaStreamWaitEvent(waiter, scratch), "cudaStreamWaitEvent");
}

void RuntimeCalls::launchWorker(cudaStream_t stream, EndWord& end) {
  const CudaDeviceGuard selected(device_);
  engine_.launchRearmingWorker(stream, end);
}

void RuntimeCalls::callOnHost(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  const CudaDeviceGuard selected(device_);
  checkCuda(cudaLaunchHostFunc(stream, function, argument), "cudaLaunchHostFunc");
}

void RuntimeCalls::setInStream(cudaStream_t stream, EndWord& end) {
  const CudaDeviceGuard selected(device_);
  const CUresult status = writeValue_(stream, reinterpret_cast<CUdeviceptr>(&end.ended), 1, 0);
  if (status != CUDA_SUCCESS)
    throw Error(Error::kCuda, "cuStreamWriteValue32: driver error ", static_cast<int>(status));
}

bool RuntimeCalls::launchSweeper() {
  // No guard: going back to the thread's default device would create a context there.
  checkCuda(cudaSetDevice(device_), "cudaSetDevice");
  return engine_.launchSweeper(sweeperStream_.get());
}

}  // namespace hushring::escort
