// Runs a masked allreduce as a pipeline of blocks. While block n is being reduced, n - 1 is unmasked, n + 1 is masked,
// and the exponents of n + 2 are found and agreed.
#pragma once

#include "coll/plan/planner.h"
#include "coll/run/executor.h"

namespace hushring::hear {

// One allreduce at a time, on a collective lane and its side lane. Only the passes touch the caller's buffers. All
// that lies between them is in host memory, where sockets read and write it in place and the host engine combines it.
class Masker final : private MaskedMemory {
 public:
  // `index` counts the group's maskers, each of which has keys of its own.
  Masker(Group& group, unsigned index, const Secret& groupKey, uint64_t blockBytes);
  ~Masker() { halt(); }

  // Where a rank that is alone on its node sends codewords from, and receives them.
  Bytes codewordPool() const { return {codewordPool_.get(), kSlots * blockBytes_}; }

  // These work as in Executor. The program must be masked.
  void begin(const Program& program, const CallBuffers& buffers, uint32_t tag);
  [[nodiscard]] bool advance();
  void halt() noexcept;

 private:
  static constexpr unsigned kSlots = 4;

  struct Epoch {
    Keys keys;
    std::unique_ptr<Engine::Key> onHost, onDevice;  // prepared at first use
    uint64_t bytes = 0;
  };
  // What a block has while it is in the pipeline.
  struct Slot {
    uint8_t *codewords = nullptr, *exponents = nullptr, *tags = nullptr;
    std::shared_ptr<Epoch> epoch;
    uint64_t operation = 0;
  };
  // Each stage takes the blocks in order, one at a time.
  struct PassStage {
    Pass::Kind kind;
    uint64_t done = 0;
    std::optional<Engine::Ticket> ticket;
  };
  struct ReduceStage {
    uint64_t done = 0;
    bool running = false;
  };

  bool holds(ConstBytes bytes) const override;

  // Both work on the stage's next block, if that is below `ready`.
  void run(PassStage& stage, uint64_t ready);
  void run(ReduceStage& stage, uint64_t ready, Executor& executor, const BlockPlan::Part& part, uint8_t* data);
  void runSideLane();
  void admitBlocks();
  std::optional<Engine::Ticket> start(Pass::Kind kind, uint64_t block);
  [[noreturn]] void reject(Engine::Outcome outcome, uint64_t block) const;

  const BlockPlan& planOf(uint64_t block) const {
    return block < program_->slices ? program_->blocks.front() : program_->blocks.back();
  }
  Slot& slotOf(uint64_t block) { return slots_[block % kSlots]; }
  Engine& engine() const { return buffers_.onDevice ? *group_.workspace().device : group_.workspace().host; }

  Group& group_;
  const uint64_t blockBytes_;
  std::shared_ptr<uint8_t> codewordPool_, sidePool_;  // apart, since only the first may travel unsealed
  std::array<Slot, kSlots> slots_;
  Executor masked_, sealed_;

  const Secret root_;
  KeySequence keys_;
  std::shared_ptr<Epoch> epoch_;
  uint64_t operations_ = 0;

  const Program* program_ = nullptr;
  Format format_{};
  CallBuffers buffers_;
  uint32_t tag_ = 0;
  uint64_t blocks_ = 0, admitted_ = 0;
  PassStage finding_{Pass::Kind::kFindExponents}, masking_{Pass::Kind::kMask}, unmasking_{Pass::Kind::kUnmask};
  ReduceStage exponents_, codewords_, tags_;
};

}  // namespace hushring::hear
