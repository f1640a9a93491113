#include "coll/run/executor.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/counters.h"
#include "base/progress.h"

namespace hushring {
namespace {

using Kind = Plan::Action::Kind;

// Enough for a piece to pass from a node's ranks to the network and back while the rest of its step is on its way.
constexpr uint32_t kRoundsAhead = 4;

uint64_t pieceBytes(const Plan::Action& action, uint64_t piece) {
  return std::min(action.bytes - piece * Plan::kPieceBytes, Plan::kPieceBytes);
}

}  // namespace

std::shared_ptr<uint8_t> allocateOnHost(uint64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw Error(Error::kSystem, "cannot map ", bytes, " bytes of scratch: ", describeErrno());
  for (const int advice : {MADV_DONTFORK, MADV_HUGEPAGE}) madvise(memory, bytes, advice);
  return {static_cast<uint8_t*>(memory), [bytes](uint8_t* mapped) { munmap(mapped, bytes); }};
}

void Executor::reserve(uint64_t scratchBytes, bool onDevice) {
  Scratch& scratch = scratch_[onDevice];
  if (scratchBytes <= scratch.bytes) return;
  constexpr uint64_t kGrain = 2 << 20;
  const uint64_t bytes = divideRoundingUp(scratchBytes, kGrain) * kGrain;
  scratch = {};
  scratch = {onDevice ? group_.gpu()->allocate(bytes) : allocateOnHost(bytes), bytes};
}

void Executor::begin(const Plan& plan, const Call& call, const CallBuffers& buffers, uint32_t tag) {
  begin(plan, call, buffers, tag, {.vectors = 1});
  allow(1);
}

void Executor::begin(const Plan& plan, const Call& call, const CallBuffers& buffers, uint32_t tag, const Batch& batch) {
  constexpr uint64_t kLineBytes = 64;
  scratchStride_ = divideRoundingUp(plan.scratchBytes, kLineBytes) * kLineBytes;
  reserve(scratchStride_ * batch.vectors, buffers.onDevice);
  batch_ = batch;
  allowed_ = 0;
  plan_ = &plan;
  type_ = call.type;
  op_ = call.op;
  spaces_ = {const_cast<uint8_t*>(buffers.input), buffers.output, scratch_[buffers.onDevice].memory.get()};
  onDevice_ = buffers.onDevice;
  tag_ = tag;
  first_ = 0;
  progress_.assign(plan.actions.size(), {});
  count(Counter::kNetworkRounds, plan.networkRounds);
}

bool Executor::advance() {
  const std::vector<Plan::Action>& actions = plan_->actions;
  collectComputations();
  // A send also tells its receiver that the peers of this rank's earlier rounds have begun the collective. So it waits
  // until each receive of those rounds has got its first piece.
  uint32_t unheardRound = UINT32_MAX;
  for (uint32_t i = first_; i < actions.size() && actions[i].round <= actions[first_].round + kRoundsAhead; ++i) {
    const Plan::Action& action = actions[i];
    if (action.kind == Kind::kCompute) {
      compute(i);
    } else {
      transfer(i, action.kind == Kind::kReceive || action.round <= unheardRound);
      if (action.kind == Kind::kReceive && progress_[i].done == 0) unheardRound = std::min(unheardRound, action.round);
    }
    if (i == first_ && isDone(i)) ++first_;
  }
  // A later computation may have collected an earlier one's last piece. The answer must agree with vectorsDone().
  while (first_ < actions.size() && isDone(first_)) ++first_;
  return first_ == actions.size();
}

uint32_t Executor::vectorsDone() const {
  uint64_t least = batch_.vectors;
  for (size_t i = plan_->actions.size(); i > first_ && least > 0; --i) {
    least = std::min(least, progress_[i - 1].done / plan_->actions[i - 1].pieces);
  }
  return least;
}

bool Executor::hasTurn(const Plan::Action& action, uint64_t Progress::* count) const {
  if (const uint32_t previous = action.previousOnPipe; previous != Plan::kNone) {
    return progress_[previous].*count == piecesOf(previous);
  }
  const Executor* const earlier = batch_.earlier;
  return !earlier || std::ranges::all_of(earlier->plan_->lastOnPipes, [&](uint32_t last) {
    const Plan::Action& theirs = earlier->plan_->actions[last];
    return theirs.kind != action.kind || theirs.peer != action.peer ||
           earlier->progress_[last].*count == earlier->piecesOf(last);
  });
}

bool Executor::mayBeginPiece(uint32_t index) const {
  const Plan::Action& action = plan_->actions[index];
  if (progress_[index].begun >= allowed_ * action.pieces) return false;
  const uint64_t vector = progress_[index].begun / action.pieces, piece = progress_[index].begun % action.pieces;
  const uint64_t begin = piece * Plan::kPieceBytes, end = begin + pieceBytes(action, piece);
  return std::ranges::all_of(action.needs, [&](const Plan::Need& need) {
    const uint64_t earlierVectors = vector * plan_->actions[need.step].pieces * Plan::kPieceBytes;
    return need.end <= begin || need.begin >= end ||
           progress_[need.step].done * Plan::kPieceBytes >= earlierVectors + std::min(end, need.end) + need.shift;
  });
}

void Executor::transfer(uint32_t index, bool mayBegin) {
  const Plan::Action& action = plan_->actions[index];
  Progress& progress = progress_[index];
  const bool sends = action.kind == Kind::kSend;
  if (!hasTurn(action, &Progress::begun)) return;

  for (; mayBegin && mayBeginPiece(index); ++progress.begun) {
    // Make the pipe only now, since a connection that is begun must be polled until it is up.
    if (!progress.pipe) progress.pipe = sends ? &group_.to({action.peer, lane_}) : &group_.from({action.peer, lane_});
    const uint64_t vector = progress.begun / action.pieces, piece = progress.begun % action.pieces;
    uint8_t* const data = address(sends ? action.left : action.to, vector, piece);
    const uint64_t bytes = pieceBytes(action, piece);
    if (!progress.pipe->post({data, bytes, onDevice_, tag_, masked_, type_, op_})) break;
  }
  for (; progress.done < progress.begun && hasTurn(action, &Progress::done); ++progress.done) {
    const std::optional<uint64_t> bytes = progress.pipe->poll();
    if (!bytes) return;
    ++threadProgress;
    if (const uint64_t due = pieceBytes(action, progress.done % action.pieces); *bytes != due) {
      throw Error(Error::kRemote, "rank ", action.peer, " sent ", *bytes, " bytes where ", due, " were due");
    }
  }
}

void Executor::compute(uint32_t index) {
  const Plan::Action& action = plan_->actions[index];
  for (uint64_t& begun = progress_[index].begun; !computations_.full() && mayBeginPiece(index); ++begun) {
    const uint64_t vector = begun / action.pieces, piece = begun % action.pieces;
    const Arithmetic whole{
        action.arithmetic,
        action.type,
        action.op,
        group_.ranks(),
        address(action.to, vector, 0),
        address(action.left, vector, 0),
        action.arithmetic == Arithmetic::Kind::kCombine ? address(action.right, vector, 0) : nullptr};
    const std::optional<Engine::Ticket> ticket =
        engine().compute(whole.slice(piece * Plan::kPieceBytes, pieceBytes(action, piece)));
    if (!ticket) return;
    computations_.push() = {index, *ticket};
    collectComputations();
  }
}

void Executor::collectComputations() {
  for (; !computations_.empty(); computations_.pop()) {
    if (engine().poll(computations_[0].ticket) == Engine::Outcome::kPending) return;
    ++progress_[computations_[0].action].done;
    ++threadProgress;
  }
}

void Executor::halt() noexcept {
  for (; !computations_.empty(); computations_.pop()) engine().cancel(computations_[0].ticket);
}

uint8_t* Executor::address(Place place, uint64_t vector, uint64_t piece) const {
  uint8_t* const base = spaces_[static_cast<size_t>(place.space)];
  if (!base) return nullptr;  // an empty buffer may have no address
  const uint64_t stride = place.space == Place::Space::kScratch ? scratchStride_ : batch_.stride;
  return base + vector * stride + place.offset + piece * Plan::kPieceBytes;
}

}  // namespace hushring
