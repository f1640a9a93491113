// A leader's methods, chosen ahead of time, so that it can get all of its scratch before the first allreduce.
#pragma once

#include "coll/plan/planner.h"

namespace hushring::plugin {

// One method serves all sizes up to a power of two. A longer call is cut into slices of the largest.
class SizeClasses {
 public:
  static constexpr unsigned kSmallestBits = 12, kLargestBits = 22;  // NCCL's own buffers give calls of 4 MiB at most
  static constexpr uint64_t kSliceBytes = uint64_t{1} << kLargestBits;

  SizeClasses(const Planner& planner, Algorithm algorithm, const Layout& layout, uint32_t rank);

  // The result is valid until the next call. Allocates nothing.
  Call& callFor(uint64_t count, DataType type, ReduceOp op);
  uint64_t scratchBytes() const { return scratchBytes_; }

 private:
  std::array<Call, kLargestBits - kSmallestBits + 1> calls_;
  uint64_t scratchBytes_ = 0;
};

}  // namespace hushring::plugin
