// A GPU on paper: it notes the escort's calls, and runs workers and host functions only when told to.
#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "kernels/escort/launching_thread.h"

namespace hushring::escort {

inline cudaStream_t streamNumber(uintptr_t number) { return reinterpret_cast<cudaStream_t>(number); }
inline uintptr_t numberOf(cudaStream_t stream) { return reinterpret_cast<uintptr_t>(stream); }

class FakeCuda : public CudaCalls {
 public:
  using Calls = std::vector<std::string>;

  // Streams are numbered from 1, so a first CommState has 1 for workers and 2 for signals.
  cudaStream_t addStream() override {
    call("stream");
    return streamNumber(++streams);
  }
  cudaEvent_t addEvent() override {
    call("event");
    return reinterpret_cast<cudaEvent_t>(this);
  }
  std::optional<uint64_t> captureOf(cudaStream_t stream) override {
    call("query");
    return captures.contains(stream) ? std::optional(captures.at(stream)) : std::nullopt;
  }
  void order(cudaStream_t first, cudaStream_t waiter, cudaEvent_t) override {
    call(numberOf(waiter), " after ", numberOf(first));
    if (captures.contains(first)) {
      EXPECT_EQ(captures.emplace(waiter, captures.at(first)).first->second, captures.at(first));
    }
  }
  void launchWorker(cudaStream_t stream, EndWord& end) override {
    call("worker on ", numberOf(stream));
    if (captures.contains(stream)) return;
    EXPECT_EQ(end.ended, 0U);
    EXPECT_EQ(std::ranges::count(workers, &end), 0) << "another worker still watches this word";
    workers.push_back(&end);
  }
  void callOnHost(cudaStream_t stream, cudaHostFn_t function, void* argument) override {
    call("host function on ", numberOf(stream));
    hostFunctions.emplace_back(function, argument);
  }
  void setInStream(cudaStream_t stream, EndWord&) override { call("write on ", numberOf(stream)); }
  bool launchSweeper() override {
    call("sweeper");
    return !sweeperAlive.exchange(true);
  }

  bool sweeping() const noexcept override { return sweeperAlive; }
  MailboxActivity activity() const noexcept override { return mailbox; }
  void waitForPost(uint64_t) noexcept override {}
  void wake() noexcept override {}
  void fail(const Error& error) noexcept override { failures.emplace_back(error.what()); }

  Calls takeCalls() { return std::exchange(calls_, {}); }
  size_t workersOnDuty() const {
    return std::ranges::count_if(workers, [](const EndWord* word) { return !word->ended; });
  }
  // As when NCCL's kernels have ended.
  void runHostFunctions() {
    for (const auto& [function, argument] : hostFunctions) function(argument);
    hostFunctions.clear();
  }
  void letWorkersLeave() {
    std::erase_if(workers, [](EndWord* word) { return std::exchange(word->ended, 0) != 0; });
  }

  uintptr_t streams = 0;
  std::map<cudaStream_t, uint64_t> captures;
  std::vector<EndWord*> workers;
  std::vector<std::pair<cudaHostFn_t, void*>> hostFunctions;
  MailboxActivity mailbox;
  std::atomic<bool> sweeperAlive = false;
  std::vector<std::string> failures;
  std::function<void()> duringCall = [] {};  // stands for a call that blocks or throws
  bool noting = true;

 private:
  template <class... Parts>
  void call(const Parts&... parts) {
    duringCall();
    if (noting) calls_.push_back(concat(parts...));
  }

  Calls calls_;
};

// One GPU with one multi-node communicator.
struct EscortFixture : testing::Test {
  EscortFixture() { cuda.takeCalls(); }

  void launch(CommState& on) {
    thread.beforeLaunch(on, nccl);
    thread.afterLaunch();
    thread.postedProxyWork();
  }
  void collective(CommState& on) {
    thread.entersApi();
    launch(on);
    thread.leavesApi();
  }
  void capture(CommState& on) {
    cuda.captures[nccl] = 1;
    collective(on);
    cuda.captures.clear();
    cuda.takeCalls();
  }
  void stayStuck(unsigned ticks = Escort::kRescueTicks) {
    for (unsigned i = 0; i < ticks; ++i) escort.inspect();
  }
  void finish() {
    cuda.runHostFunctions();
    cuda.letWorkersLeave();
  }

  cudaStream_t nccl = streamNumber(99);
  FakeCuda cuda;
  std::array<EndWord, 16> words{};
  Escort escort{cuda, words};
  CommState& commState = escort.open(true);
  LaunchingThread thread;
};

}  // namespace hushring::escort
