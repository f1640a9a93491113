// The escort's CudaCalls on a real GPU.
#pragma once

#include <mutex>
#include <vector>

#include "kernels/driver_calls.h"
#include "kernels/escort/cuda_calls.h"

namespace hushring::escort {

class RuntimeCalls : public CudaCalls {
 public:
  // The engine's device must be current.
  explicit RuntimeCalls(DeviceEngine& engine) : engine_(engine) {}

  cudaStream_t addStream() override;
  cudaEvent_t addEvent() override;
  std::optional<uint64_t> captureOf(cudaStream_t stream) override;
  void order(cudaStream_t first, cudaStream_t waiter, cudaEvent_t scratch) override;
  void launchWorker(cudaStream_t stream, const WorkerExit& exit, unsigned blocks) override;
  void storeInStream(cudaStream_t stream, uint32_t& word, uint32_t value) override;
  void awaitInStream(cudaStream_t stream, uint32_t& word, uint32_t value) override;
  bool launchSweeper(unsigned blocks) override;

  bool sweeping() const noexcept override { return engine_.sweeping(); }
  Presence sweeper() const noexcept override { return engine_.sweeper(); }
  MailboxActivity activity() const noexcept override { return engine_.activity(); }
  void waitForPost(uint64_t posted) noexcept override { engine_.waitForPost(posted); }
  void wake() noexcept override { engine_.wake(); }
  void fail(const Error& error) noexcept override { engine_.fail(error); }

 private:
  DeviceEngine& engine_;
  HUSHRING_DRIVER_CALL(waitValue_, cuStreamWaitValue32);
  const CudaStream sweeperStream_ = makeUrgentStream();

  std::mutex mutex_;
  std::vector<CudaStream> streams_;
  std::vector<CudaEvent> events_;
};

}  // namespace hushring::escort
