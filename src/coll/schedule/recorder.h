// Collects one rank's steps into rounds, and lends out scratch.
#pragma once

#include "coll/schedule/schedule.h"

namespace hushring::scheduling {

inline Place operator+(Place place, uint64_t count) { return {place.space, place.offset + count}; }
inline bool operator==(Place a, Place b) { return a.space == b.space && a.offset == b.offset; }

class Recorder {
 public:
  // Until endRound, transfers and local steps may come mixed. The transfers are put first.
  void send(uint32_t peer, Place from, uint64_t count);
  void receive(uint32_t peer, Place to, uint64_t count);
  void reduce(Place to, Place left, Place right, uint64_t count);
  void copy(Place to, Place from, uint64_t count);
  // A copy that this round's transfers need, and which therefore ends the round before.
  void copyAhead(Place to, Place from, uint64_t count);
  void endRound();

  Place borrow(uint64_t count);
  // Returns any part of borrowed scratch, once the last step that uses it is recorded. Places outside the scratch are
  // ignored.
  void giveBack(Place place, uint64_t count);

  Schedule finish() &&;

 private:
  struct Loan {
    uint64_t offset, count;
    uint64_t owed;
    uint32_t freeFrom = 0;  // a value of roundsEnded_
  };

  Schedule schedule_;
  std::vector<Step> transfers_, localSteps_;
  std::vector<Loan> loans_;  // by offset
  uint32_t roundsEnded_ = 0;
};

}  // namespace hushring::scheduling
