// Gives each of NCCL's kernels a worker, which starts with it and leaves by itself. With a copy helper, only speed
// depends on this. docs/internals/escort.md has the design.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "kernels/escort/cuda_calls.h"
#include "kernels/escort/open_operations.h"

namespace hushring::escort {

class Escort;

// What one communicator's workers share with the host. It is pinned, and zero at first.
struct alignas(64) CommWords {
  LaunchWords launches;
  uint32_t status;  // see WorkerExit
  uint32_t graphStatus, graphEnded;
};
// On the device, and zero at first.
struct CommCounters {
  uint32_t departed, graphDeparted;
};

// The escort's state for one communicator. No method throws: a launch that fails costs a warning and a worker.
class CommState {
 public:
  CommState(Escort& escort, CommWords& words, CommCounters* counters);

  Escort& escort() const { return escort_; }

  // The next launch moves so many more bytes.
  void expect(uint64_t bytes) noexcept { expectedBytes_ += bytes; }

  // Either side of the launch of NCCL's kernel, which NCCL does for a communicator on one thread at a time. The first
  // returns the launch's number, or kUnknownLaunch. The second calls CUDA only in a capture.
  uint32_t beforeLaunch(cudaStream_t stream) noexcept;
  void afterLaunch() noexcept;

  // From NCCL's proxy. They make no CUDA call.
  void operationStarts(uint32_t launch) noexcept;
  void operationStops(uint32_t launch) noexcept;
  void allOperationsStop() noexcept;

 private:
  friend class Escort;

  uint32_t nextLaunch() noexcept;
  std::chrono::milliseconds waitForLaunch() noexcept;
  bool leftBefore(uint32_t begun) const noexcept;
  uint32_t launchBeside(cudaStream_t stream, unsigned blocks);
  void forkInGraph(cudaStream_t stream, uint64_t capture, unsigned blocks);
  void publishOperations() noexcept;
  Presence presence() const noexcept;
  void dismissWorkers() noexcept;

  Escort& escort_;
  CommWords& words_;
  CommCounters* const counters_;
  std::atomic<bool> wanted_ = false;  // its kernels may give the engine work
  std::atomic<uint64_t> expectedBytes_ = 0;
  std::atomic<uint32_t> numbered_ = 0;  // the last number that a launch or a dismissal took
  std::atomic<uint32_t> newest_ = 0;    // the last launch whose worker may be waiting
  std::atomic<bool> waitedInVain_ = false;

  // The launching thread's.
  std::chrono::steady_clock::time_point waryUntil_;
  cudaStream_t workerStream_ = nullptr;
  cudaEvent_t event_ = nullptr;
  uint64_t launchBytes_ = 0;
  std::vector<cudaStream_t> branches_;               // one for each capture that has been open at the same time
  cudaStream_t trunk_ = nullptr, branch_ = nullptr;  // while a branch has yet to join

  std::mutex operationsMutex_;
  OpenOperations operations_;

  // Under the escort's mutex.
  bool open_ = false, multiNode_ = false;
  uint64_t id_ = 0;
  uint32_t lastReached_ = 0;
  unsigned stuckTicks_ = 0;
};

// One for each GPU. It has no thread of its own: see Sweeper and Watchdog.
class Escort {
 public:
  static constexpr std::chrono::milliseconds kTick{25};
  // A worker that waits for its turn holds up a hardware queue. It is dismissed when the GPU has had neither a job nor
  // a launch's turn for this long, or its communicator no turn for that long.
  static constexpr unsigned kGpuStuckTicks = std::chrono::seconds(2) / kTick;
  static constexpr unsigned kCommStuckTicks = std::chrono::seconds(30) / kTick;

  static constexpr std::chrono::seconds kWaryTime{10};

  struct Policy {
    // How long a worker stays without a job. While nothing of its launch has begun that is `forLaunch`, which outlasts
    // a thread's loss of its core, or `brief` for kWaryTime after a worker has waited in vain.
    std::chrono::milliseconds linger{250}, forLaunch{100}, brief{1};
    bool inGraphs = true;
    unsigned multiprocessors = 1;
    unsigned blocksForUnknownLink = 1;
    Cipher cipher = Cipher::kAes128Gcm;
  };

  // Something through which NCCL may give the engine work, such as a registered device buffer.
  struct Use {
    uint64_t commId;
    size_t interface;
    double rate;  // the interface's, in GB/s each way; 0 if unknown
  };

  // There is one of `counters` for each of `words`.
  Escort(CudaCalls& cuda, std::span<CommWords> words, CommCounters* counters)
      : cuda_(cuda), words_(words), counters_(counters) {}

  CudaCalls& cuda() const { return cuda_; }
  // Before the first communicator is opened.
  void setPolicy(const Policy& policy) { policy_ = policy; }

  // A closed CommState is reused for the next communicator and never freed, as NCCL's proxies may still point to it.
  // Throws if there are no words left, or CUDA fails.
  CommState& open(uint64_t commId, bool multiNode);
  void close(CommState& commState) noexcept;

  // A communicator's kernels are escorted while it has a use. Splits can share their parent's buffers, so for one that
  // spans nodes any use on the GPU will do.
  void add(const Use& use);
  void drop(const Use& use) noexcept;
  // The blocks that the links in use can keep busy, or 0 with no use.
  unsigned blocks() const noexcept { return blocks_; }

  // The best that any worker offers. A sweeper counts only once it runs, as it may be queued behind anything.
  Presence presence() noexcept;

  // Dismisses workers that have waited too long. Returns whether any may still be waiting. No CUDA call.
  bool tick() noexcept;
  // Called whenever there is something new for tick(). Set it before the first launch.
  void onActivity(std::function<void()> listener) { listener_ = std::move(listener); }

  // From now on a job that no worker takes is done all the same, and is no stall.
  void noteHelper() noexcept { hasHelper_ = true; }
  bool hasHelper() const noexcept { return hasHelper_; }

  // Fails the engine's requests, and logs the first failure itself: NCCL may never ask.
  void fail(const Error& cause) noexcept;
  bool failed() const noexcept { return failed_; }

 private:
  friend class CommState;

  struct Link {
    size_t uses = 0;
    double rate = 0;
  };

  void review() noexcept;
  void warnOfCurrentError() noexcept;

  CudaCalls& cuda_;
  const std::span<CommWords> words_;
  CommCounters* const counters_;
  Policy policy_;
  std::function<void()> listener_ = [] {};
  std::atomic<unsigned> blocks_ = 0;
  std::atomic<bool> hasHelper_ = false, failed_ = false, warned_ = false;

  std::mutex mutex_;  // never held across a CUDA call
  std::deque<CommState> commStates_;
  std::map<uint64_t, size_t> usesByComm_;
  std::map<size_t, Link> links_;  // by interface
  uint64_t lastPosted_ = 0;
  unsigned stuckTicks_ = 0;
};

}  // namespace hushring::escort
