// Copying verified plaintext into a buffer that a GPU may be polling.
#pragma once

#include "base/bytes.h"

namespace hushring {

// NCCL's LL protocols take a flag in the buffer to mean that the bytes before it have arrived, and memcpy promises
// neither order nor width. This writes each byte once, ascending, and each aligned 8-byte word in one piece.
void publish(uint8_t* to, ConstBytes from) noexcept;

}  // namespace hushring
