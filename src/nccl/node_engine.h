// Makes the ranks of a node agree on whether NCCL may hand them device pointers.
//
// NCCL merges the topologies of a node's ranks, and applies the first rank's device properties to all. So a rank on the
// host engine could be handed device pointers because a neighbour takes them. It cannot decline them through NCCL's
// variables either, since each rank searches for the node's rings by itself, and all must find the same. So such a rank
// binds a marker socket, and neighbours that see it offer host pointers only. It binds in init, and NCCL gathers from
// all ranks between init and building the topology, so every neighbour sees the marker in time.
#pragma once

#include <cstdint>

#include "base/file.h"

namespace hushring::nccl {

// One communicator's part in that agreement, for as long as it is open. Safe from any thread.
class NodeEngine {
 public:
  // `onHost` is whether this rank cannot take device pointers.
  NodeEngine(uint64_t commId, bool onHost);
  NodeEngine(const NodeEngine&) = delete;
  NodeEngine& operator=(const NodeEngine&) = delete;
  ~NodeEngine();

  // Whether that communicator has a rank on this node that offers host pointers only.
  static bool isHost(uint64_t commId);
  // Whether isHost holds for any communicator that is open in this process. NCCL asks for a device's properties without
  // naming a communicator.
  static bool anyIsHost();

 private:
  bool settle();

  const uint64_t commId_;
  bool host_;
  Descriptor marker_;  // a socket with a name that stands for the communicator and the node; it carries nothing
};

}  // namespace hushring::nccl
