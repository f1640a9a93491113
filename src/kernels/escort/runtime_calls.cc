#include "kernels/escort/runtime_calls.h"

#include "kernels/escort/marker.h"

namespace hushring::escort {

cudaStream_t RuntimeCalls::addStream() {
  CudaStream stream = makeUrgentStream();
  const std::lock_guard lock(mutex_);
  return streams_.emplace_back(std::move(stream)).get();
}

cudaEvent_t RuntimeCalls::addEvent() {
  CudaEvent event = makeEvent();
  const std::lock_guard lock(mutex_);
  return events_.emplace_back(std::move(event)).get();
}

std::optional<uint64_t> RuntimeCalls::captureOf(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  checkCuda(cudaStreamGetCaptureInfo(stream, &status, &id), "cudaStreamGetCaptureInfo");
  if (status == cudaStreamCaptureStatusNone) return std::nullopt;
  return id;
}

void RuntimeCalls::order(cudaStream_t first, cudaStream_t waiter, cudaEvent_t scratch) {
  hushring::order(first, waiter, scratch);
}

void RuntimeCalls::launchWorker(cudaStream_t stream, const WorkerExit& exit, unsigned blocks) {
  engine_.launchWorker(stream, exit, blocks);
}

void RuntimeCalls::storeInStream(cudaStream_t stream, uint32_t& word, uint32_t value) {
  checkCuda(launchMarker(stream, &word, value), "launching the escort's marker");
}

void RuntimeCalls::awaitInStream(cudaStream_t stream, uint32_t& word, uint32_t value) {
  waitValue_(stream, reinterpret_cast<CUdeviceptr>(&word), value, CU_STREAM_WAIT_VALUE_GEQ);
}

bool RuntimeCalls::launchSweeper(unsigned blocks) {
  // No guard: going back to the thread's default device would create a context there.
  checkCuda(cudaSetDevice(engine_.device()), "cudaSetDevice");
  return engine_.launchSweeper(sweeperStream_.get(), blocks);
}

}  // namespace hushring::escort
