// Runs plans, piece by piece: a piece moves on as soon as its own bytes are ready, so rounds overlap.
#pragma once

#include "coll/group/group.h"
#include "coll/plan/plan.h"

namespace hushring {

// Whole pages, which a forked child does not get.
std::shared_ptr<uint8_t> allocateOnHost(uint64_t bytes);

// One plan at a time, on a lane of its own. Once warm it allocates nothing.
class Executor {
 public:
  // A plan may run on several vectors at once, which lie `stride` bytes apart. On each pipe, an action's messages for
  // all vectors come before the next action's, so the vectors share each round's latency.
  struct Batch {
    uint32_t vectors;
    uint64_t stride;
    // Another executor of this lane, whose plan is not yet done. On each pipe, all of its messages come first.
    const Executor* earlier;
  };

  // With `masked`, messages are not sealed, and must lie within that memory.
  Executor(Group& group, uint16_t lane, const MaskedMemory* masked = nullptr)
      : group_(group), lane_(lane), masked_(masked) {}
  ~Executor() { halt(); }

  // Scratch grows to the largest plan so far. This gets it ahead of time.
  void reserve(uint64_t scratchBytes, bool onDevice);
  ConstBytes hostScratch() const { return {scratch_[0].memory.get(), scratch_[0].bytes}; }

  // The plan must last until it is done. `tag` is on all of its messages.
  void begin(const Plan& plan, const Call& call, const CallBuffers& buffers, uint32_t tag);
  // The same for a batch, which touches only as many vectors as allow() has said.
  void begin(const Plan& plan, const Call& call, const CallBuffers& buffers, uint32_t tag, const Batch& batch);
  void allow(uint64_t vectors) { allowed_ = std::min<uint64_t>(vectors, batch_.vectors); }
  // Call once the earlier executor is done, and before it begins again.
  void forgetEarlier() { batch_.earlier = nullptr; }
  uint32_t vectorsDone() const;
  // Never blocks. Returns whether the plan is done.
  [[nodiscard]] bool advance();
  // Returns once no computation touches the buffers. The group stops the pipes.
  void halt() noexcept;

 private:
  struct Progress {
    Pipe* pipe = nullptr;
    uint64_t begun = 0, done = 0;  // pieces, counted through all vectors
  };
  struct Computation {
    uint32_t action;
    Engine::Ticket ticket;
  };
  struct Scratch {
    std::shared_ptr<uint8_t> memory;
    uint64_t bytes = 0;
  };

  uint64_t piecesOf(uint32_t index) const { return plan_->actions[index].pieces * batch_.vectors; }
  bool isDone(uint32_t index) const { return progress_[index].done == piecesOf(index); }
  // Whether that count has reached its end for all that goes before the action on its pipe.
  bool hasTurn(const Plan::Action& action, uint64_t Progress::* count) const;
  bool mayBeginPiece(uint32_t index) const;
  void transfer(uint32_t index, bool mayBegin);
  void compute(uint32_t index);
  void collectComputations();
  uint8_t* address(Place place, uint64_t vector, uint64_t piece) const;
  Engine& engine() const { return onDevice_ ? *group_.workspace().device : group_.workspace().host; }

  Group& group_;
  const uint16_t lane_;
  const MaskedMemory* const masked_;
  std::array<Scratch, 2> scratch_;  // on the host, and on the device

  const Plan* plan_ = nullptr;
  DataType type_{};
  ReduceOp op_{};
  std::array<uint8_t*, 3> spaces_{};
  bool onDevice_ = false;
  uint32_t tag_ = 0;
  Batch batch_{};
  uint32_t allowed_ = 0;
  uint64_t scratchStride_ = 0;
  std::vector<Progress> progress_;
  uint32_t first_ = 0;  // the first action that is not done
  Ring<Computation, 16> computations_;
};

}  // namespace hushring
