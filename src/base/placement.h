// Where a launcher has placed this process in its job.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace hushring {

struct Placement {
  uint32_t rank, ranks;
};

struct RankVariables {
  const char *rank, *ranks;
};
// Innermost launcher first: torchrun may run under mpirun, and either under Slurm.
inline constexpr std::array<RankVariables, 4> kRankVariables = {{{"RANK", "WORLD_SIZE"},
                                                                 {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                                                 {"PMI_RANK", "PMI_SIZE"},
                                                                 {"SLURM_PROCID", "SLURM_NTASKS"}}};

// Whether this process is torchrun's agent or its like. That is no rank, though an outer launcher's variables say so.
bool startsRanks();
// Nothing for such an agent, for a rank's child, or if the variables make no sense.
std::optional<Placement> ownPlacement();

}  // namespace hushring
