// A GPU on paper: it notes the escort's calls, and runs nothing.
#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "kernels/escort/escort.h"

namespace hushring::escort {

inline cudaStream_t streamNumber(uintptr_t number) { return reinterpret_cast<cudaStream_t>(number); }
inline uintptr_t numberOf(cudaStream_t stream) { return reinterpret_cast<uintptr_t>(stream); }

class FakeCuda : public CudaCalls {
 public:
  using Calls = std::vector<std::string>;

  // Streams are numbered from 1.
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
  void launchWorker(cudaStream_t stream, const WorkerExit& exit, unsigned blocks) override {
    call("worker on ", numberOf(stream));
    lastExit = exit, lastBlocks = blocks;
  }
  void storeInStream(cudaStream_t stream, uint32_t&, uint32_t value) override {
    call("marker ", value, " on ", numberOf(stream));
  }
  void awaitInStream(cudaStream_t stream, uint32_t&, uint32_t value) override {
    call("wait for ", value, " on ", numberOf(stream));
  }
  bool launchSweeper(unsigned) override {
    call("sweeper");
    return !sweeperAlive.exchange(true);
  }

  bool sweeping() const noexcept override { return sweeperAlive; }
  Presence sweeper() const noexcept override { return sweeperAlive ? Presence::kQueued : Presence::kNone; }
  MailboxActivity activity() const noexcept override { return mailbox; }
  void waitForPost(uint64_t) noexcept override {}
  void wake() noexcept override {}
  void fail(const Error& error) noexcept override { failures.emplace_back(error.what()); }

  Calls takeCalls() { return std::exchange(calls_, {}); }

  uintptr_t streams = 0;
  std::map<cudaStream_t, uint64_t> captures;
  WorkerExit lastExit;
  unsigned lastBlocks = 0;
  MailboxActivity mailbox;
  std::atomic<bool> sweeperAlive = false;
  std::vector<std::string> failures;
  std::function<void()> duringCall = [] {};  // stands for a call that blocks or throws

 private:
  template <class... Parts>
  void call(const Parts&... parts) {
    duringCall();
    calls_.push_back(concat(parts...));
  }

  Calls calls_;
};

// An H100 with one multi-node communicator, on a link of 400 Gbit/s.
struct EscortFixture : testing::Test {
  static constexpr Escort::Use kUse{.commId = 7, .interface = 0, .rate = 50};

  EscortFixture() {
    escort.setPolicy({.multiprocessors = 132, .blocksForUnknownLink = 16});
    escort.add(kUse);
    cuda.takeCalls();
  }

  uint32_t launch(CommState& on, uint64_t bytes = 64) {
    on.expect(bytes);
    const uint32_t number = on.beforeLaunch(nccl);
    on.afterLaunch();
    return number;
  }

  cudaStream_t nccl = streamNumber(99);
  FakeCuda cuda;
  std::array<CommWords, 3> words{};
  std::array<CommCounters, 3> counters{};
  Escort escort{cuda, words, counters.data()};
  CommState& commState = escort.open(kUse.commId, true);
};

}  // namespace hushring::escort
