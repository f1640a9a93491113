// What libhushring-guard.so offers to the rest of Hushring. docs/internals/guard.md says how it works.
#pragma once

namespace hushring::guard {

inline constexpr const char* kLibraryFile = "libhushring-guard.so";

enum Scope { kNothing, kNcclOnly, kEverything };

}  // namespace hushring::guard

extern "C" {

// Preloaded, the guard covers everything on its list. Loaded by dlopen, which must be with RTLD_GLOBAL, it covers
// nothing until this is called with a Scope. The scope never shrinks.
void hushring_guard_start(int scope);

// 1 if the guard seals the TCP sockets of the object that holds this address, else 0.
int hushring_guard_covers(const void* address);

// Names, for the stats, something that was open before the guard started.
void hushring_guard_came_too_late(const char* what);

// For the constructors of libnccl-env.so and MPI's profiling library. The guard misses a loading where something else,
// such as a program that is built for gprof, has taken its hook.
void hushring_guard_loaded();

// Says that NCCL takes its variables from libnccl-env.so. Until then the guard refuses NCCL's sockets while the
// environment names another network.
void hushring_guard_variables_answered();
}
