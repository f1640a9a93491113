// Tells a thread that polls whether its own polls move anything, whatever other threads are doing.
#pragma once

#include <cstdint>

namespace hushring {

// Incremented whenever this thread advances a transfer or a collective. Callers only compare it with an earlier value.
inline thread_local constinit uint64_t threadProgress = 0;

}  // namespace hushring
