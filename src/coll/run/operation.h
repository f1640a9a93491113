// One send, receive or collective, from its start until its owner has seen it end.
#pragma once

#include <atomic>
#include <functional>
#include <utility>

#include "coll/plan/planner.h"

namespace hushring {

// It must stay in place, untouched, while it is pending. After that it may be started again.
struct Operation {
  enum class Kind { kSend, kReceive, kCollective };

  // Operations in order, linked through themselves, so that no backlog allocates.
  struct Queue {
    Operation *first = nullptr, *last = nullptr;

    void push(Operation& operation) {
      operation.next_ = nullptr;
      (first ? last->next_ : first) = &operation;
      last = &operation;
    }
    Operation& pop() { return *std::exchange(first, first->next_); }
    // Removes and returns the first that fits, if any does.
    template <class Fits>
    Operation* take(Fits fits) {
      for (Operation *before = nullptr, *each = first; each; before = std::exchange(each, each->next_)) {
        if (!fits(*each)) continue;
        (before ? before->next_ : first) = each->next_;
        if (each == last) last = before;
        return each;
      }
      return nullptr;
    }
  };

  Kind kind = Kind::kCollective;
  Route route;      // of a send or a receive
  Message message;  // likewise
  // These three are of a tagged message. A receive stores its sender at `source`, unless that is null.
  std::optional<uint64_t> tag;
  bool fromAnyPeer = false;
  int* source = nullptr;
  std::shared_ptr<const Program> program;
  CallBuffers buffers;
  // If set, the buffers are left alone until it has returned true. Any thread may call it.
  std::function<bool()> ready;

  bool pending() const { return pending_.load(std::memory_order_acquire); }

  // Once it is no longer pending: what a receive got, and why it failed if it did.
  uint64_t bytes = 0;
  std::optional<Error> error;

 private:
  friend class Communicator;
  friend class Dispatcher;

  std::atomic<bool> pending_ = false;
  Operation* next_ = nullptr;
};

}  // namespace hushring
