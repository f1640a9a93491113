// A binary tree of sealed connections over the ranks. It confirms the member table, carries a failure to every rank,
// and finds ranks that disagree on a call.
//
// Finding them costs a fast collective nothing. Its messages carry a hash of the call as their tag, and no rank can
// finish without hearing from all, so a disagreement leaves every rank waiting. Only a rank that has waited shows its
// call to its neighbours, and some pair of neighbours then differs.
#pragma once

#include <deque>

#include "coll/group/group.h"
#include "coll/plan/call.h"

namespace hushring {

class Tree {
 public:
  explicit Tree(Group& group);

  // Blocks until every rank has proved that it holds the same table. Returns rank 0's `note`.
  std::string confirm(std::string note);
  // Once, after that: blocks until this rank has a secret that rank 0 has just drawn.
  Secret shareFreshSecret();
  // After confirm, and before compare: blocks until this rank has the greatest of all ranks' values.
  uint64_t greatest(uint64_t own);
  // The longest to a neighbour. If the ranks lie at several sites, some neighbours do too.
  std::chrono::microseconds roundTrip();

  // To be called now and then, with the oldest unfinished collective if that has been waiting.
  void compare(const std::optional<CallSummary>& waiting);
  // Says how many collectives this rank has finished, before it closes.
  void leave(uint64_t finished);

 private:
  struct Neighbour {
    uint32_t rank;
    CallSummary::Encoded outgoing{}, incoming{};
    bool sending = false, receiving = false, silent = false;
    std::optional<uint64_t> shown;  // the last sequence number
    std::optional<CallSummary> latest;
  };

  enum Side { kParent, kChildren };

  // Blocks until the message has gone to, or come from, each neighbour on that side. Returns its size.
  uint64_t over(Pipe& (Group::*direction)(Route), Side side, const Message& message);
  uint64_t transfer(Pipe& (Group::*direction)(Route), const Neighbour& neighbour, const Message& message);
  bool isOn(Side side, const Neighbour& neighbour) const {
    return (neighbour.rank < group_.rank()) == (side == kParent);
  }
  void listen(Neighbour& neighbour);
  void show(Neighbour& neighbour, const CallSummary& call);

  Group& group_;
  std::deque<Neighbour> neighbours_;  // the parent first, if there is one
  std::string note_;
  Secret secret_;                                   // a member, like the note, so that it outlives a failed receive
  std::array<uint8_t, sizeof(uint64_t)> number_{};  // likewise
};

}  // namespace hushring
