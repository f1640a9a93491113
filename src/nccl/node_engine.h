// Makes the ranks of a node agree on whether NCCL may hand them device pointers.
//
// NCCL merges the topologies of a node's ranks, and then takes the first rank's word on a device for all. So a rank on
// the host engine would get a neighbour's device pointers. Nor can it decline them by NCCL's variables, since each rank
// searches for the node's rings by itself, and all must find the same. So it says that it is there, and its neighbours
// offer host pointers only. It does so in init, and NCCL gathers from all ranks between init and the topology.
#pragma once

#include <cstdint>

#include "base/file.h"

namespace hushring::nccl {

// One communicator's part in that, for as long as it is open. Safe from any thread.
class NodeEngine {
 public:
  // `onHost` is whether this rank cannot take device pointers.
  NodeEngine(uint64_t commId, bool onHost);
  NodeEngine(const NodeEngine&) = delete;
  NodeEngine& operator=(const NodeEngine&) = delete;
  ~NodeEngine();

  // Whether that communicator has a rank on this node that offers host pointers only.
  static bool isHost(uint64_t commId);
  // The same of any that is open here. NCCL asks for a device's properties without saying for which.
  static bool anyIsHost();

 private:
  bool settle();

  const uint64_t commId_;
  bool host_;
  Descriptor marker_;  // a socket with a name that stands for the communicator and the node; it carries nothing
};

}  // namespace hushring::nccl
