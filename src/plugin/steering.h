// Decides where an allreduce is faster through CollNet. NCCL's own model takes CollNet for a switch that reduces in one
// step, and knows nothing of sealing.
#pragma once

#include <cstddef>
#include <span>

#include "base/nccl_abi.h"

namespace hushring::plugin {

// Every rank must decide alike, and those that do not lead never hear from another node. So the decision is a function
// of what NCCL tells all ranks alike, and of no profile, setting or engine. docs/collnet.md has the model.
class Steering {
 public:
  using Row = float[nccl::kProtocols];

  Steering(size_t ranks, size_t nodes);

  // Moves each available CollNet entry below or above the best of the others.
  void steer(size_t bytes, std::span<Row> costs) const noexcept;

 private:
  struct Effort;

  Effort effortOf(nccl::Algorithm algorithm, nccl::Protocol protocol, double bytes) const;
  double collNetMicroseconds(nccl::Algorithm algorithm, double bytes, double linkRate) const;

  double nodes_, local_;  // ranks on a node
  double doublings_;      // of the nodes
};

}  // namespace hushring::plugin
