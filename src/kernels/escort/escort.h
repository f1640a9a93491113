// Gives each of NCCL's kernels a worker, launched before it and leaving after it. docs/internals/escort.md says why.
#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include "kernels/escort/cuda_calls.h"
#include "kernels/escort/end_signal.h"

namespace hushring::escort {

class Escort;

// The escort's state for one communicator. NCCL launches a communicator's kernels from one thread at a time.
//
//   kIdle --beforeLaunch--> kGuarding --signalEnd--> kIdle
//                            |     ^
//                     rescue |     | the next call here launches another worker
//                            v     |
//                           kDismissed --afterLaunch--> kExposed --that launch returns--> kGuarding
//
//   kIdle --beforeLaunch, in a capture--> kCapturing --afterLaunch--> kIdle
class CommState {
 public:
  enum class State {
    kIdle,       // every worker's end signal is enqueued
    kGuarding,   // a worker is enqueued, and its end signal is not
    kDismissed,  // the rescue has told that worker to exit
    kExposed,    // NCCL's kernel was then enqueued without a worker
    kCapturing,  // a worker is in the graph, on a branch that has yet to join
  };

  explicit CommState(Escort& escort) : escort_(escort) {}

  Escort& escort() const { return escort_; }
  State state() const { return state_; }

  // None of these throws: a failure fails the engine, and leaves the CommState idle and no worker waiting.

  // Later kernels share the first one's worker, until signalEnd.
  void beforeLaunch(cudaStream_t stream) noexcept;
  // NCCL has not yet posted the kernel's proxy work, so blocking here would leave the kernel spinning. Calls CUDA only
  // in a capture or after a rescue.
  void afterLaunch() noexcept;
  // Lets the worker leave once all that is on NCCL's stream has finished.
  void signalEnd() noexcept;

 private:
  friend class Escort;
  friend class LaunchingThread;

  template <class Step>
  void attempt(Step step) noexcept;
  State heartbeat();
  void fork();
  void launchWorker();
  void forkInGraph(uint64_t capture);
  void joinInGraph();

  Escort& escort_;
  bool open_ = false, multiNode_ = false;
  cudaStream_t workerStream_ = nullptr, signalStream_ = nullptr;
  cudaEvent_t event_ = nullptr;
  cudaStream_t ncclStream_ = nullptr;

  // The rescue reads and writes these too, so they change under the escort's mutex.
  std::atomic<State> state_ = State::kIdle;
  EndSignal* endSignal_ = nullptr;
  unsigned stuckTicks_ = 0;

  // Workers that are still queued behind earlier work on NCCL's stream. Counted only once a graph has been captured.
  std::atomic<unsigned> unstarted_ = 0;

  std::vector<cudaStream_t> branches_;  // one for each capture that has been open at the same time
  cudaStream_t branch_ = nullptr;
  EndSignal* graphEndSignal_ = nullptr;  // NCCL runs a communicator's graphs one at a time, so they share it

  CommState* nextOwed_ = nullptr;  // in its launching thread's list
};

// One for each GPU. It has no thread of its own: see Sweeper and Watchdog.
class Escort {
 public:
  // How long a launching thread must be stuck, with NCCL's proxies asleep, before its worker is dismissed.
  static constexpr unsigned kRescueTicks = 10;

  Escort(CudaCalls& cuda, std::span<EndWord> words) : cuda_(cuda), endSignals_(words) {}

  CudaCalls& cuda() const { return cuda_; }

  // A closed CommState is reused for the next communicator and never freed, as NCCL's proxies may still point to it.
  CommState& open(bool multiNode);
  void close(CommState& commState) noexcept;
  unsigned openComms() const noexcept { return openComms_; }

  // A user is anything through which NCCL may give the engine work. While there is one, every kernel is escorted, even
  // within one node: NCCL uses the network there too if the GPUs' NICs are faster than the path between them.
  void addUser() noexcept { ++users_; }
  void dropUser() noexcept { --users_; }

  void proxyWakes() noexcept { ++awakeProxies_; }
  void proxySleeps() noexcept { --awakeProxies_; }

  // False if no worker is enqueued or in any graph, so that only a sweeper can take a job.
  bool workerExpected() const noexcept { return everCaptured_ || endSignals_.holding() > 0; }
  bool everCaptured() const noexcept { return everCaptured_; }

  struct Inspection {
    bool busy = false;          // a CommState is not idle
    unsigned exposedTicks = 0;  // the longest that one has been in kExposed
  };
  // One tick of the rescue. No CUDA call.
  Inspection inspect() noexcept;
  // Called whenever there is something new to inspect. Set it before the first launch.
  void onActivity(std::function<void()> listener) { listener_ = std::move(listener); }

  // Fails the engine's requests, and logs the first failure itself: NCCL may never ask.
  void fail(const Error& cause) noexcept;
  bool failed() const noexcept { return failed_; }

 private:
  friend class CommState;

  CudaCalls& cuda_;
  std::function<void()> listener_ = [] {};
  std::atomic<unsigned> openComms_ = 0, users_ = 0, awakeProxies_ = 0;  // multi-node CommStates are users too
  std::atomic<bool> everCaptured_ = false, failed_ = false;

  std::mutex mutex_;  // never held across a CUDA call
  EndSignals endSignals_;
  std::deque<CommState> commStates_;
};

}  // namespace hushring::escort
