// The ranks of a tool: started here, or by torchrun, mpirun or Slurm.
#pragma once

#include <functional>

#include "base/text.h"
#include "tune/plain_bootstrap.h"

namespace hushring::tuning {

struct World {
  World(PlainBootstrap met, HostAndPort where);

  unsigned rank() const { return ranks.rank(); }
  unsigned size() const { return ranks.size(); }
  // Makes this rank's GPU current, and returns it. Ranks share GPUs if there are too few.
  int selectGpu() const;

  PlainBootstrap ranks;
  const HostAndPort address;  // of the bootstrap; free again for a communicator's rendezvous
  const unsigned rankOnMachine;
};

// Ranks to start on loopback. With neither given, a launcher's ranks are used, or else two nodes of one rank.
struct LocalRanks {
  unsigned nodes = 0, perNode = 0;
};

// Runs `body` as each rank that this command stands for. Returns the first status that is not 0.
int runRanks(std::string_view purpose, LocalRanks local, const std::function<int(World&)>& body);

// Reports the exception being handled, and returns the exit status for it.
int reportFailure(std::optional<unsigned> rank) noexcept;

}  // namespace hushring::tuning
