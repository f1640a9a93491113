// The engine that seals and opens on CPU threads. It makes no CUDA call.
#pragma once

#include <mutex>
#include <vector>

#include "base/thread_pool.h"
#include "engine/engine.h"

namespace hushring {

// Whether anything but our own calls can write to staging, as a fabric's NIC can at any moment.
enum class Exposure { kExposed, kPrivate };

class HostEngine final : public Engine {
 public:
  HostEngine(Bytes staging, ThreadPool& threadPool, Exposure exposure = Exposure::kExposed,
             CipherLibrary library = fastestCipherLibrary());
  ~HostEngine() override;

  std::unique_ptr<Key> prepare(const TrafficKey& key) override;
  std::optional<Ticket> start(Operation operation, const Key& key, const Chunk& chunk, unsigned ways) override;
  std::optional<Ticket> compute(const Arithmetic& arithmetic) override;
  std::unique_ptr<Key> prepare(const hear::Keys& keys) override;
  std::optional<Ticket> start(const hear::Pass& pass, const Key* keys) override;
  Outcome poll(Ticket ticket) override;
  bool cancel(Ticket ticket) noexcept override;
  unsigned width() const override { return threadPool_.width(); }
  Exposure exposure() const { return exposure_; }

 private:
  class Job;

  std::optional<Ticket> takeIdle();
  void recycle(Ticket ticket) noexcept;

  Bytes staging_;
  Exposure exposure_;
  ThreadPool& threadPool_;
  CipherLibrary library_;
  std::vector<Job> jobs_;
  std::mutex mutex_;
  std::vector<Ticket> idle_;
};

}  // namespace hushring
