// Tries out, on this very GPU and driver, what CUDA does not promise. The GPU must be current. No kernel outlives a
// call.
#pragma once

#include "kernels/helper/copy_helper.h"

namespace hushring::helper {

// Throws, naming the step, unless the helper can write lines to a spinning kernel in the order that LL and LL128 need,
// and read its answer, both in memory from cudaMalloc and, where the GPU has that, in cuMem memory.
void prove(CopyHelper& helper, std::chrono::milliseconds timeout);

// Whether two branches of a graph run at the same time. If not, this takes `timeout`.
bool branchesOverlap(std::chrono::milliseconds timeout);

}  // namespace hushring::helper
