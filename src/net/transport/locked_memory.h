// The limit on memory that a process may lock, against which the kernel counts every registration with a NIC.
#pragma once

#include <cstdint>
#include <string_view>

namespace hushring {

// UINT64_MAX if there is none, or if this process is exempt.
uint64_t lockableBytes();

inline constexpr std::string_view kHowToLockMore = "set `ulimit -l unlimited`, or give a container IPC_LOCK";

}  // namespace hushring
