// Tells a thread that polls whether its own polls move anything, whatever other threads are doing.
#pragma once

#include <cstdint>

namespace hushring {

// How often this thread has moved part of a transfer or a collective on. Only a change means anything.
inline thread_local constinit uint64_t threadProgress = 0;

}  // namespace hushring
