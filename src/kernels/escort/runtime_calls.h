// The escort's CudaCalls on a real GPU.
#pragma once

#include <cudaTypedefs.h>

#include <mutex>
#include <vector>

#include "kernels/escort/cuda_calls.h"

namespace hushring::escort {

class RuntimeCalls : public CudaCalls {
 public:
  // The engine's device must be current here. Later calls select it themselves.
  explicit RuntimeCalls(DeviceEngine& engine);

  cudaStream_t addStream() override;
  cudaEvent_t addEvent() override;
  std::optional<uint64_t> captureOf(cudaStream_t stream) override;
  void order(cudaStream_t first, cudaStream_t waiter, cudaEvent_t scratch) override;
  void launchWorker(cudaStream_t stream, EndWord& end) override;
  void callOnHost(cudaStream_t stream, cudaHostFn_t function, void* argument) override;
  void setInStream(cudaStream_t stream, EndWord& end) override;
  bool launchSweeper() override;

  bool sweeping() const noexcept override { return engine_.sweeping(); }
  MailboxActivity activity() const noexcept override { return engine_.activity(); }
  void waitForPost(uint64_t posted) noexcept override { engine_.waitForPost(posted); }
  void wake() noexcept override { engine_.wake(); }
  void fail(const Error& error) noexcept override { engine_.fail(error); }

 private:
  DeviceEngine& engine_;
  const int device_;
  const PFN_cuStreamWriteValue32_v11070 writeValue_;
  const CudaStream sweeperStream_;

  std::mutex mutex_;
  std::vector<CudaStream> streams_;
  std::vector<CudaEvent> events_;
};

}  // namespace hushring::escort
