// Linking allocations.cc replaces operator new, for the program and every library that it loads.
#pragma once

#include <cstddef>

namespace hushring::testing {

// How many the calling thread has made since it last asked.
size_t takeAllocationCount();
// While set, the calling thread's all fail.
void refuseAllocations(bool refuse);

}  // namespace hushring::testing
