// Finds the release of the NCCL that is calling. No plugin table gives it, and the process may hold several copies of
// NCCL, or one that no symbol look-up would find.
#pragma once

#include <optional>
#include <ostream>

namespace hushring::nccl {

struct NcclRelease {
  int major = 0, minor = 0, patch = 0;

  bool operator==(const NcclRelease&) const = default;
  friend std::ostream& operator<<(std::ostream& text, const NcclRelease& release) {
    return text << release.major << '.' << release.minor << '.' << release.patch;
  }
};

// Asks the objects on the calling thread's stack, nearest first: by ncclGetVersion where one exports it, else by the
// banner that NCCL logs, which remains when it is linked statically and hidden.
std::optional<NcclRelease> callingNcclRelease();
// An address in the object that holds that NCCL, or null.
const void* callingNccl();

}  // namespace hushring::nccl
