// HUSHRING_INNER_COLLNET: another vendor's CollNet plugin, such as SHARP's, as the reducer of masked codewords.
#pragma once

#include "coll/communicator.h"

namespace hushring::plugin {

// Loads the library, makes one of its groups from the communicator's ranks, and attaches that. Every rank calls it,
// and it blocks. The library sees only the masker's pool, and is asked only for sums of 32- and 64-bit integers.
void joinInnerCollNet(Communicator& communicator, const std::string& library, uint64_t commId, int device);

}  // namespace hushring::plugin
