// The environment that `hushring run` sets and `hushring env` prints.
#pragma once

#include <string>
#include <vector>

namespace hushring::nccl {

struct Assignment {
  std::string name, value;
};

// The variables of nccl/variables.h. Logs each value of the user's that they replace.
std::vector<Assignment> ncclAssignments(bool collNet);
// Those of UCX's variables that the library would have to set. None if the job will not use UCX.
std::vector<Assignment> ucxAssignments();

// Warns of a vendor's net plugin that NCCL would have used, unless HUSHRING_TRANSPORT says what to do without it. To be
// called before NCCL_NET_PLUGIN is assigned.
void warnOfVendorPlugin();

// The folder of the plugin that belongs to this executable. Throws unless that plugin loads.
std::string pluginFolder();
// LD_LIBRARY_PATH, led by that folder.
Assignment libraryPathAssignment();
// NCCL_ENV_PLUGIN for the libnccl-env.so in that folder, the site's own plugin as HUSHRING_ENV_PLUGIN, and, unless the
// guard is off, LD_PRELOAD, led by the guard. Throws unless these libraries load.
std::vector<Assignment> guardAssignments();

}  // namespace hushring::nccl
