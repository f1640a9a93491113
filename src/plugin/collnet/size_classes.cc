#include "plugin/collnet/size_classes.h"

#include <algorithm>
#include <bit>

namespace hushring::plugin {

SizeClasses::SizeClasses(const Planner& planner, Algorithm algorithm, const Layout& layout, uint32_t rank) {
  for (unsigned index = 0; index < calls_.size(); ++index) {
    Call largest{.problem = {Collective::kAllreduce, (uint64_t{1} << (kSmallestBits + index)) / sizeof(double)},
                 .type = DataType::kFloat64,
                 .algorithm = algorithm};
    largest.method = planner.methodFor(largest);
    calls_[index] = largest;
    for (const bool ordered : {false, true}) {
      largest.problem.ordered = ordered;
      scratchBytes_ = std::max(scratchBytes_, Plan(largest, *largest.method, false, layout, rank).scratchBytes);
    }
  }
  // A smaller call can need half as much again, where blocks of unequal length leave holes in the scratch.
  scratchBytes_ *= 2;
}

Call& SizeClasses::callFor(uint64_t count, DataType type, ReduceOp op) {
  const uint64_t bytes =
      std::clamp(std::min(count, kSliceBytes) * sizeOf(type), uint64_t{1} << kSmallestBits, kSliceBytes);
  Call& call = calls_[std::bit_width(bytes - 1) - kSmallestBits];
  call.problem.count = count;
  call.type = type;
  call.op = op;
  return call;
}

}  // namespace hushring::plugin
