#include "kernels/escort/rehearsal.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "kernels/escort/stand_in.h"

namespace hushring::escort {
namespace {

// NCCL's largest launch.
constexpr unsigned kNcclBlocks = 64, kNcclThreads = 640;
// Other streams that must keep running. With the escort's and NCCL's, they use CUDA's default number of hardware
// queues. With more, an application blocks itself anyway whenever one of its streams waits for a collective.
constexpr size_t kOtherStreams = 4;

struct Stage {
  StandInFlags gate, standIn, others[kOtherStreams];
  EndWord end;
  uint8_t plain[16];
};

bool isSet(uint32_t& flag) { return std::atomic_ref(flag).load(std::memory_order_acquire) != 0; }
void set(uint32_t& flag) { std::atomic_ref(flag).store(1, std::memory_order_release); }

unsigned attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  checkCuda(cudaDeviceGetAttribute(&value, which, device), "cudaDeviceGetAttribute");
  return value;
}

class Rehearsal {
 public:
  Rehearsal(DeviceEngine& engine, CudaCalls& cuda, std::chrono::milliseconds stepTimeout)
      : engine_(engine), cuda_(cuda), stepTimeout_(stepTimeout) {
    for (CudaStream& stream : otherStreams_) stream = makeOrdinaryStream();
  }
  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;

  // Releases every kernel and waits for it, whichever step failed.
  ~Rehearsal() {
    for (uint32_t* flag : {&stage_.gate.released, &stage_.standIn.released, &stage_.end.ended}) set(*flag);
    if (ticket_) engine_.cancel(*ticket_);
    for (const CudaStream* stream : {&ncclStream_, &workerStream_, &signalStream_})
      cudaStreamSynchronize(stream->get());
  }

  void run() {
    launchTogether();
    await("the stand-in for NCCL's kernel does not start beside the worker",
          [&] { return isSet(stage_.standIn.started); });
    sealBeside();
    runOtherStreams();
    if (isSet(stage_.standIn.timedOut)) refuse("the GPU ran other kernels only after the stand-in for NCCL's gave up");
    set(stage_.standIn.released);
    await("the worker does not leave after NCCL's kernel", [&] {
      const cudaError_t status = cudaStreamQuery(workerStream_.get());
      if (status != cudaErrorNotReady) checkCuda(status, "running the worker");
      return status == cudaSuccess;
    });
  }

 private:
  static CudaStream makeOrdinaryStream() {
    cudaStream_t stream = nullptr;
    checkCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    return CudaStream(stream);
  }

  [[noreturn]] static void refuse(const char* finding) { throw Error(Error::kSystem, "in a rehearsal, ", finding); }

  template <class Condition>
  void await(const char* otherwise, Condition condition) const {
    const auto deadline = std::chrono::steady_clock::now() + stepTimeout_;
    for (bool late = false; !condition(); late = std::chrono::steady_clock::now() > deadline) {
      if (late) refuse(otherwise);
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  // A gate kernel makes both kernels ready at once, as they are when queued behind an application's work.
  void launchTogether() {
    const int device = engine_.device();
    // One block on each multiprocessor, leaving too little room for a worker's block but enough for a small kernel.
    const StandInShape filling = {std::min(kNcclBlocks, attribute(cudaDevAttrMultiProcessorCount, device)),
                                  kNcclThreads, attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) - (8 << 10)};
    prepareStandIn(filling.sharedBytes);
    launchStandIn(ncclStream_.get(), stage_.gate, {}, stepTimeout_);
    // The worker has no time-out, so check that launches are asynchronous before launching it.
    if (isSet(stage_.gate.timedOut)) refuse("a launch waits for its kernel, as under a debugger or a profiler");

    cuda_.order(ncclStream_.get(), workerStream_.get(), event_.get());
    cuda_.launchWorker(workerStream_.get(), stage_.end);
    launchStandIn(ncclStream_.get(), stage_.standIn, filling, 2 * stepTimeout_);
    cuda_.order(ncclStream_.get(), signalStream_.get(), event_.get());
    cuda_.callOnHost(signalStream_.get(), [](void* end) { set(static_cast<EndWord*>(end)->ended); }, &stage_.end);
    set(stage_.gate.released);
  }

  void sealBeside() {
    key_ = engine_.prepare(TrafficKey());  // seals zeros that go nowhere
    ticket_ = engine_.start(Engine::Operation::kSeal, *key_, {stage_.plain, sizeof stage_.plain}, 1);
    if (!ticket_) refuse("the engine takes no job");
    await("the worker does not run beside a stand-in for NCCL's kernel",
          [&] { return engine_.poll(*ticket_) != Engine::Outcome::kPending; });
    ticket_.reset();
    key_.reset();  // while there is a worker to wipe it
  }

  void runOtherStreams() {
    for (size_t i = 0; i < kOtherStreams; ++i) {
      set(stage_.others[i].released);
      launchStandIn(otherStreams_[i].get(), stage_.others[i], {}, stepTimeout_);
    }
    await("the worker's end signal holds up other streams (see CUDA_DEVICE_MAX_CONNECTIONS)",
          [&] { return std::ranges::all_of(stage_.others, [](StandInFlags& flags) { return isSet(flags.started); }); });
  }

  DeviceEngine& engine_;
  CudaCalls& cuda_;
  const std::chrono::milliseconds stepTimeout_;
  const PinnedMemory<Stage> memory_ = allocatePinned<Stage>(1);
  Stage& stage_ = memory_[0];
  const CudaStream ncclStream_ = makeOrdinaryStream();
  const CudaStream workerStream_ = makeUrgentStream(), signalStream_ = makeUrgentStream();
  std::array<CudaStream, kOtherStreams> otherStreams_;
  const CudaEvent event_ = makeEvent();
  std::unique_ptr<Engine::Key> key_;
  std::optional<Engine::Ticket> ticket_;
};

}  // namespace

void rehearse(DeviceEngine& engine, CudaCalls& cuda, std::chrono::milliseconds stepTimeout) {
  Rehearsal(engine, cuda, stepTimeout).run();
}

}  // namespace hushring::escort
