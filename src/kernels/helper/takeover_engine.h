// The device engine, made independent of its workers: a job that none of them takes is done on the CPU instead.
#pragma once

#include <condition_variable>
#include <thread>

#include "base/awake_timer.h"
#include "kernels/helper/host_runner.h"
#include "kernels/helper/patience.h"

namespace hushring::helper {

// A ticket is done wholly by workers or wholly by this engine's own thread, so nothing is computed or stored twice.
// Polling a ticket is what hands it over.
class TakeoverEngine final : public Engine {
 public:
  // None of the functions may call CUDA or throw.
  struct Options {
    SlotFinder slotOf;
    std::function<Presence()> presence;
    std::function<void(const Error&)> fail;  // must fail the device engine
    // How long a job may wait for a worker if its memory is not attached to the helper.
    std::chrono::milliseconds timeout;
  };

  TakeoverEngine(DeviceEngine& device, CopyHelper& helper, Options options);
  // Every ticket must have ended.
  ~TakeoverEngine() override;

  std::unique_ptr<Key> prepare(const TrafficKey& key) override;
  std::optional<Ticket> start(Operation operation, const Key& key, const Chunk& chunk, unsigned ways) override;
  std::optional<Ticket> compute(const Arithmetic& arithmetic) override;
  std::unique_ptr<Key> prepare(const hear::Keys& keys) override;
  std::optional<Ticket> start(const hear::Pass& pass, const Key* keys) override;
  [[nodiscard]] Outcome poll(Ticket ticket) override;
  bool cancel(Ticket ticket) noexcept override;
  unsigned width() const override { return device_.width(); }

 private:
  using Clock = Patience::Clock;

  // It belongs to the ticket's holder, and while it is queued or running also to the thread.
  struct Request {
    Work work;
    const Key* hostKey = nullptr;
    std::optional<Ticket> onDevice;
    Clock::time_point posted;
    std::optional<AwakeTimer> unreachable;
    Outcome outcome = Outcome::kPending;  // under the mutex; it stays so if the engine fails
  };

  template <class Post>
  std::optional<Ticket> begin(const Work& work, const Key* key, Post post);
  void takeOverIfDue(Ticket ticket);
  void enqueue(Ticket ticket);
  void end(Ticket ticket) noexcept;
  void serve();
  void warnIfBusy();

  DeviceEngine& device_;
  const Options options_;
  HostRunner runner_;
  std::vector<Request> requests_;
  std::atomic<bool> workersAbsent_ = false;  // a copy of patience_'s
  std::atomic<bool> stopRunning_ = false;
  bool warned_ = false;

  std::mutex mutex_;  // for what follows; never held while the helper works
  std::condition_variable queued_, ran_;
  Patience patience_;
  std::vector<Ticket> free_, queue_;  // both have room for every ticket
  std::optional<Ticket> running_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace hushring::helper
