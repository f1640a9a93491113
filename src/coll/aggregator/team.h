// A complete team at the aggregator: frame k of every member is combined, and the total goes back to them all.
#pragma once

#include <poll.h>

#include <atomic>
#include <thread>

#include "coll/aggregator/protocol.h"
#include "net/connection/liveness.h"

namespace hushring::aggregator {

// Each team has a thread of its own, so teams neither wait for each other nor fail together. A member that is more than
// a window ahead of the slowest is simply not read, and TCP holds it back.
class Team {
 public:
  using Sockets = std::vector<std::unique_ptr<FrameSocket>>;

  // The most memory that a team of this size holds.
  static uint64_t bytesFor(size_t members) { return (members + kWindow) * kFrameBytes; }

  // The team ends when every member has left, at its first failure, or once `stop` is readable.
  Team(Sockets sockets, std::chrono::milliseconds timeout, int stop);
  ~Team() { thread_.join(); }

  size_t size() const { return size_; }
  bool ended() const { return ended_; }

 private:
  using Clock = std::chrono::steady_clock;

  // In frames. That is 2 MiB, many times the message that a client sends before it reads.
  static constexpr size_t kWindow = 32;

  struct alignas(64) Frame : std::array<uint8_t, kFrameBytes> {};
  struct Member {
    std::unique_ptr<FrameSocket> socket;  // null once it has left
    std::optional<Liveness> liveness;     // invalid once the member has left
    std::unique_ptr<Frame> inbox = std::make_unique<Frame>();
    std::optional<Header> held;           // the header of the frame in the inbox, until that is combined
    uint64_t combined = 0, answered = 0;  // frames
    bool answering = false;               // the frame that is being sent is a total
    Clock::time_point lastSent;
  };
  struct Total {
    std::unique_ptr<Frame> codewords = std::make_unique<Frame>();
    Header header;
    size_t contributions = 0;
  };

  void run();
  void serve();
  // Each returns whether a frame has moved on.
  bool receive(Member& member);
  bool combine(size_t index);
  bool answer(Member& member, Clock::time_point now);
  // Drops members whose machines no longer answer.
  void watchMachines(Clock::time_point now);
  bool anyWaits() const;
  // Frees the totals that every member has received, and throws if a total needs a member that has left. Returns
  // whether any member remains.
  bool review();
  // Polls the sockets. Returns false once `stop` is readable.
  bool wait(bool block);

  const size_t size_;
  const Milliseconds keepAlivePeriod_, tickPeriod_, longestIdleOutage_;
  Clock::time_point lastTick_ = Clock::now();
  std::vector<Member> members_;
  std::vector<Total> totals_{kWindow};
  std::vector<pollfd> events_;                      // for each member, and then the stop
  uint64_t opened_ = 0, complete_ = 0, freed_ = 0;  // totals
  std::atomic<bool> ended_ = false;
  std::thread thread_;
};

}  // namespace hushring::aggregator
