// Reduces batches of HEAR's blocks on one lane, two at a time, so that a batch is sent while the one before is on its
// way.
#pragma once

#include "coll/plan/block_plan.h"
#include "coll/run/executor.h"

namespace hushring::hear {

// How far one of a block's three vectors has come. Both count blocks.
struct Reduction {
  const uint64_t* ready;  // those whose vector has been made
  uint64_t done = 0;
};

// Every rank must begin the same batches in the same order, which is then their order on each pipe.
class BatchLane {
 public:
  BatchLane(Group& group, uint16_t lane, const MaskedMemory* masked = nullptr)
      : turns_{Turn{{group, lane, masked}}, Turn{{group, lane, masked}}} {}

  void reserve(uint64_t scratchBytes);
  std::array<ConstBytes, 2> scratch() const {
    return {turns_[0].executor.hostScratch(), turns_[1].executor.hostScratch()};
  }

  bool full() const { return running_ == turns_.size(); }
  // Reduces, in place, the vectors of `blocks` blocks from `first` on, which begin at `data` and lie `stride` apart.
  void begin(Reduction& reduction, uint64_t first, uint32_t blocks, const BlockPlan::Part& part, uint8_t* data,
             uint64_t stride, uint32_t tag);
  // Never blocks. Raises the reductions' counts.
  void advance();
  void halt() noexcept;

 private:
  struct Turn {
    Executor executor;
    Reduction* reduction = nullptr;
    uint64_t first = 0;
  };

  Turn& turn(size_t age) { return turns_[(oldest_ + age) % turns_.size()]; }

  std::array<Turn, 2> turns_;
  size_t oldest_ = 0, running_ = 0;
};

}  // namespace hushring::hear
