#include "coll/on_demand_gpu.h"

#include <cuda.h>
#include <dlfcn.h>

#include "base/log.h"
#include "coll/device_staging.h"
#include "kernels/escort/gpu_runtime.h"

namespace hushring {
namespace {

// A connection stripes over all rails, and stages on the GPU only if each of them suits it.
size_t deviceSlotsFor(const DeviceStagingPlan& plan, const Rails& rails, const std::string& gpuPciPath) {
  const DeviceStaging place = plan.adjust({.pciPath = gpuPciPath});
  const auto far = std::ranges::find_if(rails.nics, [&](const Interface& nic) { return !place.suits(nic); });
  const size_t slots = plan(gpuPciPath);
  if (slots == 0 || far == rails.nics.end()) return slots;
  logWarning("staging in host memory, which is slower: the rail on ", far->name,
             " is far from the GPU. Give this rank only its GPU's NIC with NCCL_IB_HCA, or set HUSHRING_STAGING=gpu");
  return 0;
}

}  // namespace

namespace {

// Events that operations borrow, so that a message creates none. Safe from any thread.
class EventPool {
 public:
  // This and borrow() need the events' GPU to be the current one.
  EventPool() {
    while (all_.size() < kEventsAtFirst) add();
  }

  // An event may come back before it has happened, since recording it again replaces what it waits for.
  std::shared_ptr<CUevent_st> borrow() {
    std::unique_lock lock(mutex_);
    if (idle_.empty()) add();
    CUevent_st* const event = idle_.back();
    idle_.pop_back();
    lock.unlock();
    return {event, [this](CUevent_st* used) {
              const std::lock_guard held(mutex_);
              idle_.push_back(used);
            }};
  }

 private:
  static constexpr size_t kEventsAtFirst = 64;

  void add() {
    all_.push_back(makeEvent());
    idle_.reserve(all_.capacity());  // so that returning an event cannot throw
    idle_.push_back(all_.back().get());
  }

  std::mutex mutex_;
  std::vector<CudaEvent> all_;
  std::vector<CUevent_st*> idle_;
};

}  // namespace

struct OnDemandGpu::State {
  State(int device, Network& network)
      : plan(network.transport().planDeviceStaging(network.settings())),
        runtime(device, {.poolBytes = network.settings().poolBytes,
                         .timeout = network.settings().timeout,
                         .deviceStagingSlots =
                             [&](const std::string& path) {
                               return plan.slots ? deviceSlotsFor(plan, network.rails(0), path) : 0;
                             }}),
        workspace(runtime.engine().staging(), network.threadPool(), &runtime.engine(), network.exposure(),
                  {[this](size_t slots) { return runtime.engine().extendStaging(slots); }},
                  stagingFor(plan, runtime.gpuDirect())) {
    runtime.stopThreadsAtExit();
  }

  const DeviceStagingPlan plan;
  GpuRuntime runtime;
  Workspace workspace;
  EventPool events;
};

OnDemandGpu::OnDemandGpu(int device, Network& network)
    : device_(device), state_([&] {
        const CudaDeviceGuard selected(device);
        const RelaxedCaptureGuard relaxed;
        return std::make_unique<State>(device, network);
      }()) {}

OnDemandGpu::~OnDemandGpu() = default;

Workspace& OnDemandGpu::workspace() { return state_->workspace; }

void OnDemandGpu::adoptThread() { checkCuda(cudaSetDevice(device_), "cudaSetDevice"); }

std::shared_ptr<uint8_t> OnDemandGpu::allocate(size_t bytes) {
  const CudaDeviceGuard selected(device_);
  const RelaxedCaptureGuard relaxed;
  return {allocateOnDevice<uint8_t>(bytes).release(), CudaRelease<cudaFree>()};
}

std::shared_ptr<uint8_t> OnDemandGpu::allocateMapped(size_t bytes) {
  const CudaDeviceGuard selected(device_);
  const RelaxedCaptureGuard relaxed;
  return {allocatePinned<uint8_t>(bytes).release(), CudaRelease<cudaFreeHost>()};
}

std::shared_ptr<uint8_t> OnDemandGpu::pin(Bytes memory) {
  const CudaDeviceGuard selected(device_);
  const RelaxedCaptureGuard relaxed;
  checkCuda(cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterMapped), "pinning shared memory");
  std::shared_ptr<uint8_t> registered(memory.data(), CudaRelease<cudaHostUnregister>());
  void* address = nullptr;
  checkCuda(cudaHostGetDevicePointer(&address, memory.data(), 0), "cudaHostGetDevicePointer");
  return {registered, static_cast<uint8_t*>(address)};
}

std::function<bool()> OnDemandGpu::after(cudaStream_t stream) {
  const CudaDeviceGuard selected(device_);
  auto capture = cudaStreamCaptureStatusNone;
  checkCuda(cudaStreamIsCapturing(stream, &capture), "the stream");
  if (capture != cudaStreamCaptureStatusNone) {
    throw Error(Error::kUsage, "the stream is being captured, and a transfer cannot be part of a CUDA graph");
  }
  const std::shared_ptr<CUevent_st> event = state_->events.borrow();
  checkCuda(cudaEventRecord(event.get(), stream), "recording an event in the stream");
  return [event, device = device_, reached = false]() mutable {
    if (reached) return true;
    const CudaDeviceGuard current(device);
    const RelaxedCaptureGuard relaxed;
    const cudaError_t status = cudaEventQuery(event.get());
    if (status != cudaErrorNotReady) checkCuda(status, "the work that comes first in the stream");
    return reached = status == cudaSuccess;
  };
}

std::optional<int> gpuHolding(const void* pointer) {
  // The driver's call, since the runtime's would create a context in a program that has no use for one.
  static const auto query = [] {
    void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    return reinterpret_cast<decltype(&cuPointerGetAttributes)>(driver ? dlsym(driver, "cuPointerGetAttributes")
                                                                      : nullptr);
  }();
  CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  unsigned type = 0;
  int device = 0;
  void* values[] = {&type, &device};
  if (!query || !pointer) return {};
  const CUresult status = query(2, attributes, values, reinterpret_cast<CUdeviceptr>(pointer));
  // Treating a device pointer as host memory would crash a process that is exiting on another thread.
  if (status == CUDA_ERROR_DEINITIALIZED) throw Error(Error::kCuda, "CUDA has shut down, as the process is exiting");
  if (status != CUDA_SUCCESS) return {};
  return type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED ? std::optional(device) : std::nullopt;
}

}  // namespace hushring
