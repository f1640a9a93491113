// What torchrun, Slurm and mpirun say of a job in its environment.
#pragma once

#include <functional>

#include "base/placement.h"
#include "base/text.h"

namespace hushring {

// A variable's trimmed value, or empty.
using Environment = std::function<std::string_view(const char*)>;

// Both throw, with advice, if no launcher has said.
Placement launcherPlacement(const Environment& environment);
HostAndPort launcherRendezvous(const Environment& environment);

}  // namespace hushring
