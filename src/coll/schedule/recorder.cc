#include "coll/schedule/recorder.h"

#include <algorithm>

namespace hushring::scheduling {

void Recorder::send(uint32_t peer, Place from, uint64_t count) {
  transfers_.push_back({.kind = Step::Kind::kSend, .peer = peer, .count = count, .left = from});
}

void Recorder::receive(uint32_t peer, Place to, uint64_t count) {
  transfers_.push_back({.kind = Step::Kind::kReceive, .peer = peer, .count = count, .to = to});
}

void Recorder::reduce(Place to, Place left, Place right, uint64_t count) {
  localSteps_.push_back({.kind = Step::Kind::kReduce, .count = count, .to = to, .left = left, .right = right});
}

void Recorder::copy(Place to, Place from, uint64_t count) {
  localSteps_.push_back({.kind = Step::Kind::kCopy, .count = count, .to = to, .left = from});
}

void Recorder::copyAhead(Place to, Place from, uint64_t count) {
  auto& steps = schedule_.steps;
  const uint32_t round = steps.empty() ? 0 : steps.back().round;
  steps.push_back({.kind = Step::Kind::kCopy, .round = round, .count = count, .to = to, .left = from});
}

void Recorder::endRound() {
  auto& steps = schedule_.steps;
  const uint32_t round = steps.empty() ? 0 : steps.back().round + !transfers_.empty();
  roundsEnded_ += !transfers_.empty();
  for (auto* pending : {&transfers_, &localSteps_}) {
    for (const Step& step : *pending) steps.emplace_back(step).round = round;
    pending->clear();
  }
}

Place Recorder::borrow(uint64_t count) {
  std::erase_if(loans_, [&](const Loan& loan) { return loan.owed == 0 && loan.freeFrom <= roundsEnded_; });
  uint64_t offset = 0;
  auto next = loans_.begin();
  for (; next != loans_.end() && next->offset < offset + count; ++next) offset = next->offset + next->count;
  loans_.insert(next, {offset, count, count});
  schedule_.scratch = std::max(schedule_.scratch, offset + count);
  return {Place::Space::kScratch, offset};
}

void Recorder::giveBack(Place place, uint64_t count) {
  if (place.space != Place::Space::kScratch) return;
  for (Loan& loan : loans_) {
    const uint64_t begin = std::max(place.offset, loan.offset);
    const uint64_t end = std::min(place.offset + count, loan.offset + loan.count);
    if (begin >= end) continue;
    loan.owed -= end - begin;
    // Unused for a round, so that the next round's receives need not wait for this one.
    loan.freeFrom = roundsEnded_ + 2;
  }
}

Schedule Recorder::finish() && {
  endRound();
  return std::move(schedule_);
}

}  // namespace hushring::scheduling
