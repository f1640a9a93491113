// Runs a masked allreduce as a pipeline of blocks. While block n is being reduced, n - 1 is unmasked, n + 1 is masked,
// and the exponents of n + 2 are found and agreed. On a long link, several blocks are reduced together as a batch.
#pragma once

#include "coll/plan/planner.h"
#include "coll/run/batch_lane.h"

namespace hushring::hear {

// One allreduce at a time, on a collective lane and its side lane. Only the passes touch the caller's buffers. All
// that lies between them is in host memory, where sockets read and write it in place and the host engine combines it.
class Masker final : private MaskedMemory {
 public:
  // `index` counts the group's maskers, each of which has keys of its own. Every rank gives the same sizes.
  Masker(Group& group, unsigned index, const Secret& groupKey, uint64_t blockBytes, uint32_t batchBlocks);
  ~Masker() { halt(); }

  // Where a rank that is alone on its node sends codewords from, and receives them.
  Bytes codewordPool() const { return {codewordPool_.get(), slots_.size() * blockBytes_}; }

  // These work as in Executor. The program must be masked.
  void begin(const Program& program, const CallBuffers& buffers, uint32_t tag);
  [[nodiscard]] bool advance();
  void halt() noexcept;

 private:
  // One for each stage. With longer batches there is room for two of those.
  static constexpr uint32_t kLeastSlots = 4;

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
  // Each pass takes the blocks in order, one at a time.
  struct PassStage {
    Pass::Kind kind;
    uint64_t done = 0;
    std::optional<Engine::Ticket> ticket;
  };
  struct ReduceStage : Reduction {
    uint64_t begun = 0, batches = 0;  // the blocks and the batches that have been begun
  };

  bool holds(ConstBytes bytes) const override;

  // Works on the stage's next block, if that is below `ready`.
  void run(PassStage& stage, uint64_t ready);
  void beginBatch(ReduceStage& stage, BatchLane& lane, const BlockPlan::Part& part, uint8_t* data, uint64_t stride);
  void runCodewordLane();
  void runSideLane();
  void admitBlocks();
  std::optional<Engine::Ticket> start(Pass::Kind kind, uint64_t block);
  [[noreturn]] void reject(Engine::Outcome outcome, uint64_t block) const;

  const BlockPlan& planOf(uint64_t block) const {
    return block < program_->slices ? program_->blocks.front() : program_->blocks.back();
  }
  Slot& slotOf(uint64_t block) { return slots_[block % slots_.size()]; }
  Engine& engine() const { return buffers_.onDevice ? *group_.workspace().device : group_.workspace().host; }

  Group& group_;
  const uint64_t blockBytes_, sideBytes_;  // of a slot in each pool
  const uint32_t batchBlocks_;
  std::shared_ptr<uint8_t> codewordPool_, sidePool_;  // apart, since only the first may travel unsealed
  std::vector<Slot> slots_;
  BatchLane masked_, sealed_;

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
  ReduceStage exponents_{{&finding_.done}}, codewords_{{&masking_.done}}, tags_{{&masking_.done}};
};

}  // namespace hushring::hear
