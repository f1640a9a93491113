// What `run` and `env` leave to the guard beyond its defaults, and what they say of traffic that stays in clear.
#pragma once

#include "cli/commands.h"
#include "nccl/job_environment.h"

namespace hushring::cli {

// HUSHRING_SEAL and HUSHRING_NO_SEAL, with the options added. An option wins over the other variable. Throws for a
// library that could not be sealed as asked.
std::vector<nccl::Assignment> sealAssignments(const JobOptions& options);

// Names the settings that let plaintext out.
void noteExceptions();

}  // namespace hushring::cli
