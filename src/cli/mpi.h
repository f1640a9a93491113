// What --mpi adds to `run` and `env`.
#pragma once

#include "cli/commands.h"
#include "nccl/job_environment.h"

namespace hushring::cli {

// HUSHRING_MPI, and what keeps MPI to TCP and shared memory. Logs each choice of the user's that they replace. None
// without the option or that variable.
std::vector<nccl::Assignment> mpiAssignments(const JobOptions& options);

// Throws if MPI is to be sealed and is linked into this program, where the guard cannot tell its calls.
void refuseStaticMpi(const std::string& program, const JobOptions& options);

}  // namespace hushring::cli
