// The rehearsal must pass on a GPU that does what the escort assumes, and notice each way of not doing so.
#include "kernels/escort/rehearsal.h"

#include <gmock/gmock.h>

#include "kernels/escort/runtime_calls.h"

namespace hushring::escort {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

struct Rehearsal : testing::Test {
  template <class FaultyPort>
  void expectFinding(const char* finding) {
    FaultyPort cuda(engine);
    EXPECT_THAT([&] { rehearse(engine, cuda, 1s); }, ThrowsMessage<Error>(HasSubstr(finding)));
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  }

  DeviceEngine engine{0, 64 * kStagingSlotBytes};
};

TEST_F(Rehearsal, Passes) {
  RuntimeCalls cuda(engine);
  rehearse(engine, cuda, 30s);
  EXPECT_TRUE(engine.activity().idle());
}

// Puts the worker in front of the stand-in, in the same stream.
struct SerialPort : RuntimeCalls {
  using RuntimeCalls::RuntimeCalls;
  void order(cudaStream_t first, cudaStream_t, cudaEvent_t) override { nccl = first; }
  void launchWorker(cudaStream_t, EndWord& end) override { RuntimeCalls::launchWorker(nccl, end); }
  void callOnHost(cudaStream_t, cudaHostFn_t, void*) override {}
  cudaStream_t nccl = nullptr;
};

TEST_F(Rehearsal, NoticesKernelsThatDoNotOverlap) { expectFinding<SerialPort>("does not start beside the worker"); }

struct WorkerlessPort : RuntimeCalls {
  using RuntimeCalls::RuntimeCalls;
  void launchWorker(cudaStream_t, EndWord&) override {}
};

TEST_F(Rehearsal, NoticesAWorkerThatFindsNoRoom) { expectFinding<WorkerlessPort>("does not run beside"); }

struct DeafPort : RuntimeCalls {
  using RuntimeCalls::RuntimeCalls;
  void callOnHost(cudaStream_t, cudaHostFn_t, void*) override {}
};

TEST_F(Rehearsal, NoticesAWorkerThatStays) { expectFinding<DeafPort>("does not leave"); }

// As on a driver whose host functions wait in a hardware queue, like kernels and writes.
struct QueueHoldingPort : RuntimeCalls {
  using RuntimeCalls::RuntimeCalls;
  void callOnHost(cudaStream_t stream, cudaHostFn_t, void* end) override {
    setInStream(stream, *static_cast<EndWord*>(end));
  }
};

// Run with CUDA_DEVICE_MAX_CONNECTIONS=1.
TEST_F(Rehearsal, NoticesASignalThatHoldsUpAQueue) { expectFinding<QueueHoldingPort>("holds up other streams"); }

}  // namespace
}  // namespace hushring::escort
