// Counts heap allocations, by interposing on glibc's allocator for the whole process.
#pragma once

#include <cstdint>

namespace hushring::perf {

uint64_t allocationsOfProcess();
uint64_t allocationsOfThisThread();

}  // namespace hushring::perf
