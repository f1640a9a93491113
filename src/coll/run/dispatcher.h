// Moves a group's pending operations: each lane's messages in order, and the collectives in order.
#pragma once

#include <bitset>
#include <deque>

#include "coll/run/masker.h"
#include "coll/run/matcher.h"
#include "coll/run/operation.h"
#include "coll/run/tree.h"

namespace hushring {

// For one thread at a time. Only confirm and startMasking block.
class Dispatcher {
 public:
  // With a `concurrency` above 1, that many collectives run at once, so none may depend on another's result.
  Dispatcher(Group& group, unsigned concurrency);

  std::string confirm(std::string note) { return tree_.confirm(std::move(note)); }
  // After confirm, for HEAR: shares a fresh key, joins any aggregators, agrees on the length of a batch, and gets
  // the pools. A batch has at most `limit` bytes.
  void startMasking(uint64_t blockBytes, uint64_t limit);
  // Gives each collective lane the reducer that `open` makes for the memory that holds its codewords.
  void attach(const std::function<std::shared_ptr<Reducer>(Bytes pool)>& open);
  void reserve(uint64_t scratchBytes, bool onDevice);

  void add(Operation& operation) noexcept;
  // Does what can be done now. After an exception, call fail.
  void advance();
  // Ends every operation with the error, once nothing touches its buffers. Returns the first cause.
  Error fail(const Error& error);
  // Closes cleanly. Nothing may be pending, or follow.
  void leave();

  bool idle() const { return pending_ == 0; }

 private:
  using Queue = Operation::Queue;

  struct Transfers {
    Pipe* pipe = nullptr;
    Queue waiting, posted;
  };
  struct Runner {
    Runner(Group& group, uint16_t lane) : executor(group, lane) {}

    Executor executor;
    std::unique_ptr<hear::Masker> masker;
    Operation* operation = nullptr;
    uint64_t sequence = 0, slice = 0;
  };

  void sortArrivals();
  void advance(Transfers& transfers);
  void advanceTagged();
  void advanceCollectives();
  // Returns whether its operation is done.
  bool advance(Runner& runner);
  void beginSlice(Runner& runner);
  void checkNowAndThen();
  void finish(Operation& operation, const std::optional<Error>& error);

  Group& group_;
  Tree tree_;
  size_t pending_ = 0;
  Queue arrivals_, collectives_, taggedEnded_;
  std::map<std::pair<Operation::Kind, Route>, Transfers> transfers_;
  std::vector<Transfers*> busy_;
  std::map<uint16_t, Matcher> matchers_;  // by lane
  std::bitset<kUserLanes> untaggedLanes_;
  std::deque<Runner> runners_;
  uint64_t begun_ = 0;  // collectives
  std::optional<uint64_t> oldestAtLastCheck_;
  Group::Clock::time_point nextCheck_;
};

}  // namespace hushring
