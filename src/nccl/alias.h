// NCCL 2.28 and 2.29 forget the plugin's name when their last communicator closes, and then ask for libnccl-net.so.
#pragma once

#include "nccl/release.h"

namespace hushring::nccl {

// Unless NCCL_NET_PLUGIN_REF_COUNT prevents that, loads an empty library that has the SONAME libnccl-net.so and depends
// on this plugin, so that NCCL's dlopen finds us again. Only this process is affected. Warns if that fails.
void aliasDefaultPluginName(const std::optional<NcclRelease>& release);

}  // namespace hushring::nccl
