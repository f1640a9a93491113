// Decides which objects' sockets are sealed.
#pragma once

#include "base/loaded_object.h"
#include "guard/guard.h"
#include "guard/preload/endpoint.h"

namespace hushring::guard {

enum class Family { kOther, kHushring, kNccl, kTorch, kZeroMq, kMpi };

// The program or shared library that makes a call.
struct Library {
  std::string_view name;  // its file's, without the folder
  Family family = Family::kOther;
  bool program = false;

  // By its name alone, which misses an NCCL that is linked statically.
  static Library named(const LoadedObject& object);
  static Library at(const void* address);

  // Whether it is on the built-in list or in HUSHRING_SEAL, whatever the scope.
  bool listed() const;
  bool covered() const;

  // The sockets that stay in clear though their library is covered.
  bool loopbackInClear() const { return family == Family::kZeroMq || family == Family::kMpi; }
  bool listensInClear(const Endpoint& own) const;
  bool connectsInClear(const Endpoint& peer) const;
};

// False under HUSHRING_GUARD=off, and before hushring_guard_start if the guard is not preloaded.
bool active();
// For the stats, whose thread must not read the environment. They know of HUSHRING_GUARD=off themselves.
const char* scopeName();
void widenScope(Scope wanted);

// The trimmed value, or empty.
std::string_view variable(const char* name);
// Not substr, which needs libstdc++ to throw.
inline std::string_view firstOf(std::string_view text, size_t most) {
  return {text.begin(), text.begin() + std::min(text.size(), most)};
}
bool equalInAnyCase(std::string_view a, std::string_view b);

}  // namespace hushring::guard
