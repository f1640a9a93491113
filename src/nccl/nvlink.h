// NVLink between nodes, as between the trays of an NVL72 rack. It passes no network plugin, so it cannot be sealed.
#pragma once

#include <string>

#include "base/settings.h"

namespace hushring::nccl {

// Whether NVML has a GPU of this machine in an NVLink domain that can span nodes.
bool inNvlinkDomain();

// What becomes of that NVLink under these settings, as a sentence for the log.
std::string describeNvlink(const Settings& settings);

// Says that where there is such a domain. It is a warning unless the user has set HUSHRING_NVLINK.
void noteNvlink(const Settings& settings);

}  // namespace hushring::nccl
