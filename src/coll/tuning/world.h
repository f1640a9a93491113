// The ranks of a run: started here, or by torchrun, mpirun or Slurm.
#pragma once

#include <functional>

#include "net/tuning/rendezvous.h"
#include "tool/options.h"

namespace hushring::perf {

struct World {
  tuning::Rendezvous ranks;
  unsigned rankOnMachine;

  unsigned rank() const { return ranks.rank(); }
  unsigned size() const { return ranks.size(); }
  // Makes this rank's GPU current, and returns it. Ranks share GPUs if there are too few.
  int selectGpu() const;
};

// Runs `body` as each rank that this command stands for. Returns the first status that is not 0.
int runRanks(const Options& options, const std::function<int(World&)>& body);

// Reports the exception being handled, and returns the exit status for it.
int reportFailure(std::optional<unsigned> rank) noexcept;

// The first of Slurm's "gpu[03-08,11],login1".
std::string firstHostOf(std::string_view nodeList);

}  // namespace hushring::perf
