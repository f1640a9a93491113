// How the guard tells the stats what it has seen. They find the function by name, since the guard may be absent.
#pragma once

#include <cstddef>

namespace hushring {

enum class GuardNote : int {
  kScope,      // one note: "on", "nccl" or "absent"
  kCovered,    // the libraries whose sockets it has sealed
  kUncovered,  // what it has seen reach another node in clear
};

}  // namespace hushring

// The note of that kind with that number, or null after the last. It lasts as long as the process.
extern "C" const char* hushring_guard_note(hushring::GuardNote kind, size_t number);
