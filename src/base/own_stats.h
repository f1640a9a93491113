// One library's part of the process's stats, for stats.cc, which merges the parts.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace hushring {

nlohmann::ordered_json ownStats();

}  // namespace hushring
