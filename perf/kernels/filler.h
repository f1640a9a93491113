// A kernel that holds most of each multiprocessor's shared memory, so that a small kernel fits beside it and no worker.
#pragma once

#include "kernels/helper/stand_in.h"

namespace hushring {

// Returns the number of blocks, each of which adds 1 to `flags.started`. They leave when released, or after `timeout`.
unsigned launchFiller(cudaStream_t stream, helper::StandInFlags& flags, std::chrono::nanoseconds timeout);

}  // namespace hushring
