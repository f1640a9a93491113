// Decides where an allreduce is faster through CollNet. NCCL's own model takes CollNet for a switch that reduces in one
// step, and knows nothing of sealing.
#pragma once

#include <atomic>
#include <cstddef>
#include <span>

#include "base/nccl_abi.h"

namespace hushring::plugin {

// Every rank must decide alike, and those that do not lead never hear from another node. So the decision is a function
// of what NCCL tells all ranks alike, and of HUSHRING_ALLREDUCE, but of no profile or engine. docs/guide/collnet.md has
// the model.
class CollNetTuner {
 public:
  using Row = float[nccl::kProtocols];

  // HEAR runs only through CollNet, which `masking` therefore prefers at any cost.
  CollNetTuner(size_t ranks, size_t nodes, bool masking);

  // Moves each available CollNet entry below or above the best of the others.
  void adjustCosts(size_t bytes, std::span<Row> costs) noexcept;

 private:
  struct Effort;

  Effort effortOf(nccl::Algorithm algorithm, nccl::Protocol protocol, double bytes) const;
  double collNetMicroseconds(nccl::Algorithm algorithm, double bytes, double linkRate) const;

  double nodes_, local_;  // local_ is the number of ranks on a node
  double doublings_;      // log2 of the nodes, rounded up
  bool masking_;
  std::atomic_flag warned_;
};

}  // namespace hushring::plugin
