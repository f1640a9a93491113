// All that the escort asks of a GPU and its engine, so that its logic can be tested without either.
#pragma once

#include <optional>

#include "kernels/device_engine.h"

namespace hushring::escort {

class CudaCalls {
 public:
  virtual ~CudaCalls() = default;

  // These call CUDA, so they may block or throw. Streams and events live as long as this object.

  virtual cudaStream_t addStream() = 0;
  virtual cudaEvent_t addEvent() = 0;
  // The graph capture that the stream is part of, if any.
  virtual std::optional<uint64_t> captureOf(cudaStream_t stream) = 0;
  // Later work on `waiter` runs after all that `first` holds now.
  virtual void order(cudaStream_t first, cudaStream_t waiter, cudaEvent_t scratch) = 0;
  // The worker clears `end` as it leaves.
  virtual void launchWorker(cudaStream_t stream, EndWord& end) = 0;
  virtual void callOnHost(cudaStream_t stream, cudaHostFn_t function, void* argument) = 0;
  virtual void setInStream(cudaStream_t stream, EndWord& end) = 0;
  // Only from the sweeper's thread. False if the last sweeper has not left.
  virtual bool launchSweeper() = 0;

  // These never call CUDA. DeviceEngine describes them.

  virtual bool sweeping() const noexcept = 0;
  virtual MailboxActivity activity() const noexcept = 0;
  virtual void waitForPost(uint64_t posted) noexcept = 0;
  virtual void wake() noexcept = 0;
  virtual void fail(const Error& error) noexcept = 0;
};

}  // namespace hushring::escort
