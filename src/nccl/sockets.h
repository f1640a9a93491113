// Whether NCCL's own sockets are guarded: those of its bootstrap, its proxy service and RAS.
#pragma once

#include "base/settings.h"
#include "guard/guard.h"
#include "nccl/release.h"

namespace hushring::nccl {

inline constexpr const char* kEnvironmentPluginFile = "libnccl-env.so";

bool loadsEnvironmentPlugins(const NcclRelease& release);

// Throws, with the line to add, if the NCCL that is calling has sockets that the guard does not cover, unless the
// settings ask for that. A program that calls the plugin without NCCL has no such sockets.
void requireGuardedSockets(const Settings& settings, const std::optional<NcclRelease>& release);

// The guard at this path as an entry of LD_PRELOAD. That list is split at spaces and colons, so with one in the path
// the entry is the bare name, which the loader looks for on LD_LIBRARY_PATH.
std::string preloadEntry(const std::string& path);

}  // namespace hushring::nccl
