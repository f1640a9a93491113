// All that the escort asks of a GPU and its engine, so that its logic can be tested without either.
#pragma once

#include <optional>

#include "kernels/device/worker.h"
#include "kernels/device_engine.h"

namespace hushring::escort {

class CudaCalls {
 public:
  virtual ~CudaCalls() = default;

  // These call CUDA, so they may block or throw. They need the GPU to be current, as NCCL has it when it calls the
  // hook. Streams and events live as long as this object.

  virtual cudaStream_t addStream() = 0;
  virtual cudaEvent_t addEvent() = 0;
  // The graph capture that the stream is part of, if any.
  virtual std::optional<uint64_t> captureOf(cudaStream_t stream) = 0;
  // Later work on `waiter` runs after all that `first` holds now.
  virtual void order(cudaStream_t first, cudaStream_t waiter, cudaEvent_t scratch) = 0;
  virtual void launchWorker(cudaStream_t stream, const WorkerExit& exit, unsigned blocks) = 0;
  // By a kernel of one thread, which waits only for its own stream. A stream write may wait for a whole hardware queue.
  virtual void storeInStream(cudaStream_t stream, uint32_t& word, uint32_t value) = 0;
  // Later work on the stream runs once the pinned word is at or past `value`, modulo 2^32.
  virtual void awaitInStream(cudaStream_t stream, uint32_t& word, uint32_t value) = 0;
  // Only from the sweeper's thread, where it selects the GPU. False if the last sweeper has not left.
  virtual bool launchSweeper(unsigned blocks) = 0;

  // These never call CUDA. DeviceEngine describes them.

  virtual bool sweeping() const noexcept = 0;
  virtual Presence sweeper() const noexcept = 0;
  virtual MailboxActivity activity() const noexcept = 0;
  virtual void waitForPost(uint64_t posted) noexcept = 0;
  virtual void wake() noexcept = 0;
  virtual void fail(const Error& error) noexcept = 0;
};

}  // namespace hushring::escort
