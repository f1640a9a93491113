// Keeps our sockets and shared memory from the host's forked children, such as data loaders. A copy in a child would
// hide this process's death from its peers, and hold its ports and memory for as long as the child lives.
#pragma once

#include <array>
#include <functional>

#include "base/file.h"

namespace hushring {

// Called by the libraries only. Our own programs pass sockets to their children on purpose.
void guardAgainstForks();

// Runs `open`, which returns a descriptor or -1, and preserves its errno. After guardAgainstForks(), every forked child
// closes the descriptor, so a child must never destroy the object that owns it.
Descriptor keptFromChildren(const std::function<int()>& open);

// The same for both ends of a new Unix socket pair of that type. After a failure neither is open, and errno says why.
std::array<Descriptor, 2> socketPairKeptFromChildren(int type);

// Closes such a descriptor, whose file the host may later get under the same number.
void closeAndForget(Descriptor descriptor);

}  // namespace hushring
