// What UCX takes only from the environment. Setting a variable is not safe beside other threads, so `hushring run` and
// `hushring env` export these, and the library sets only those that are still missing.
#pragma once

#include <list>
#include <span>

#include "base/scoped_variable.h"

namespace hushring::ucx {

struct Variable {
  const char *name, *value;
};

// Left to itself, loading UCX patches mmap, munmap and brk, takes five signals, and may mount a file system. It reads
// these only then. Its cache of registrations needs the patches, and we register everything ourselves.
inline constexpr Variable kQuietVariables[] = {{"UCX_MEM_EVENTS", "no"},
                                               {"UCX_ERROR_SIGNALS", ""},
                                               {"UCX_DEBUG_SIGNO", "0"},
                                               {"UCX_HANDLE_ERRORS", "none"},
                                               {"UCX_VFS_ENABLE", "no"}};
// UCX's own TCP is slow in its default segments of 8K, and by default gives up on an idle socket's outage after 28 s.
inline constexpr Variable kTcpVariables[] = {
    {"UCX_TCP_TX_SEG_SIZE", "256K"}, {"UCX_TCP_RX_SEG_SIZE", "256K"}, {"UCX_TCP_KEEPCNT", "127"}};

[[nodiscard]] inline std::list<ScopedVariable> setMissing(std::span<const Variable> variables) {
  std::list<ScopedVariable> scopes;
  for (const Variable& each : variables) scopes.emplace_back(each.name, each.value, ScopedVariable::kIfUnset);
  return scopes;
}

}  // namespace hushring::ucx
