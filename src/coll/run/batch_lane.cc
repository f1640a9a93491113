#include "coll/run/batch_lane.h"

namespace hushring::hear {

void BatchLane::reserve(uint64_t scratchBytes) {
  for (Turn& each : turns_) each.executor.reserve(scratchBytes, false);
}

void BatchLane::begin(Reduction& reduction, uint64_t first, uint32_t blocks, const BlockPlan::Part& part, uint8_t* data,
                      uint64_t stride, uint32_t tag) {
  Turn& next = turn(running_);
  next.executor.begin(part.plan, part.call, {data, data}, tag,
                      {blocks, stride, running_ > 0 ? &turn(0).executor : nullptr});
  next.reduction = &reduction;
  next.first = first;
  ++running_;
}

// Only the older batch reports and ends. So a reduction's count has no gaps, and no batch is left running once every
// count is complete.
void BatchLane::advance() {
  for (size_t age = 0; age < running_;) {
    Turn& each = turn(age);
    each.executor.allow(std::max(*each.reduction->ready, each.first) - each.first);
    const bool finished = each.executor.advance();
    if (age == 0) each.reduction->done = each.first + each.executor.vectorsDone();
    if (age == 0 && finished) {
      oldest_ = (oldest_ + 1) % turns_.size();
      --running_;
      turn(0).executor.forgetEarlier();
    } else {
      ++age;
    }
  }
}

void BatchLane::halt() noexcept {
  for (Turn& each : turns_) each.executor.halt();
}

}  // namespace hushring::hear
