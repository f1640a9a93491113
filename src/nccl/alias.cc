#include "nccl/alias.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "base/log.h"
#include "base/settings.h"
#include "nccl/quirks.h"
#include "nccl/variables.h"

namespace hushring::nccl {
namespace {

constexpr const char* kAliasFile = "hushring-nccl-alias.so";

// Another library of that name may have been loaded first.
bool defaultNameLeadsTo(const Dl_info& us) {
  void* const library = dlopen("libnccl-net.so", RTLD_NOW | RTLD_NOLOAD);
  if (!library) return false;
  Dl_info found{};
  const bool ours = dladdr(dlsym(library, "ncclNetPlugin_v11"), &found) && found.dli_fbase == us.dli_fbase;
  dlclose(library);
  return ours;
}

}  // namespace

void aliasDefaultPluginName(const std::optional<NcclRelease>& release) {
  if (!release || !quirksOf(release).forgetsPluginName) return;
  const std::string network = lowercase(environmentValue("NCCL_NET"));
  if (!network.empty() && network != kNetworkName) return;
  if (std::strtol(std::string(environmentValue("NCCL_NET_PLUGIN_REF_COUNT")).c_str(), nullptr, 0) > 0) return;

  Dl_info us{};
  if (!dladdr(&kAliasFile, &us) || defaultNameLeadsTo(us)) return;
  std::error_code ignored;
  const std::filesystem::path alias = std::filesystem::canonical(us.dli_fname, ignored).replace_filename(kAliasFile);
  if (alias.is_absolute() && dlopen(alias.c_str(), RTLD_NOW | RTLD_LOCAL) && defaultNameLeadsTo(us)) return;
  logWarning("NCCL ", *release, " will forget this plugin when its last communicator closes, and ", alias.string(),
             " cannot stand in; set NCCL_NET_PLUGIN_REF_COUNT=1 or use `hushring run`");
}

}  // namespace hushring::nccl
