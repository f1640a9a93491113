// Runs a mode over every size, type and reduction that was asked for.
#pragma once

#include "tool/mode.h"

namespace hushring::perf {

// Throws for options that no mode can honour.
void requireSweep(const Options& options);

// One rank's part. Returns the exit status, which is not 0 if any value was wrong.
int sweep(const Options& options, World& world);

}  // namespace hushring::perf
