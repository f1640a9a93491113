#include "nccl/job_environment.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "env/table.h"
#include "env/variables.h"
#include "nccl/sockets.h"
#include "nccl/variables.h"
#include "net/transport/nccl_configuration.h"
#include "net/transport/transport.h"
#include "net/transport/ucx/variables.h"

namespace hushring::nccl {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPluginFile = "libnccl-net-hushring.so";
constexpr const char* kGuardCoreFile = "libhushring-guard-core.so";
constexpr size_t kLongestPluginName = 254;  // NCCL cuts a longer one

// An installation has a folder for NCCL's libraries alone, so that no other of the prefix displaces one of the job's.
fs::path findPluginFolder() {
  const fs::path bin = fs::read_symlink("/proc/self/exe").parent_path();
  const fs::path installed = (bin / HUSHRING_PLUGIN_FOLDER).lexically_normal();
  const fs::path built = bin.parent_path() / "lib";
  for (const fs::path& folder : {installed, built}) {
    if (std::error_code ignored; fs::exists(folder / kPluginFile, ignored)) return folder;
  }
  throw Error(Error::kUsage, "cannot find the plugin: ", kPluginFile, " is in neither ", installed.string(), " nor ",
              built.string());
}

// Checked here because NCCL logs why a plugin fails to load only at INFO level, and the loader runs a program without a
// preload that fails.
void requireLoadable(const char* what, const fs::path& file, const char* symbol = nullptr) {
  void* const library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library || (symbol && !dlsym(library, symbol)))
    throw Error(Error::kUsage, "cannot load ", what, ": ", dlerror());
}

// An earlier entry for the guard goes, since a process must have only one.
std::string withGuardFirst(const fs::path& file) {
  std::string others(environmentValue("LD_PRELOAD")), list = preloadEntry(file);
  std::ranges::replace(others, ' ', ':');
  for (const std::string_view entry : split(others, ':')) {
    if (fs::path(entry).filename() != guard::kLibraryFile) list += concat(':', entry);
  }
  return list;
}

// The vendor's net plugin that NCCL would load, by the name that HUSHRING_TRANSPORT takes for it. Empty if there is
// none.
std::string vendorPlugin() {
  for (const std::string_view name : split(environmentValue("NCCL_NET_PLUGIN"), ',')) {
    if (lowercase(name) != "none" && name.find(kNetworkName) == std::string_view::npos) return std::string(name);
  }
  if (!environmentValue("NCCL_NET_PLUGIN").empty()) return {};
  void* const library = dlopen("libnccl-net.so", RTLD_LAZY | RTLD_LOCAL);
  link_map* found = nullptr;
  if (!library || dlinfo(library, RTLD_DI_LINKMAP, &found) != 0) return {};
  std::error_code ignored;
  return fs::canonical(found->l_name, ignored).filename() == kPluginFile ? "" : found->l_name;
}

}  // namespace

void warnOfVendorPlugin() {
  if (settings().transport != TransportChoice::kAuto) return;
  if (const std::string vendor = printable(vendorPlugin()); !vendor.empty()) {
    logWarning(
        "Hushring takes the place of the NCCL plugin ", vendor,
        ", and the job may lose its fast network; to send the sealed data through it, set HUSHRING_TRANSPORT=plugin:",
        vendor);
  }
}

std::vector<Assignment> ncclAssignments(bool collNet) {
  std::vector<NcclVariable> variables = ncclVariables();
  if (collNet || hearWanted()) std::ranges::move(collNetVariables(), std::back_inserter(variables));
  std::vector<Assignment> assignments;
  for (const NcclVariable& variable : variables) {
    if (const std::string note = variable.describeOverride(); !note.empty()) logInfo(note);
    assignments.push_back({variable.name, variable.value});
  }
  warnIfLl128IsForced();
  return assignments;
}

std::vector<Assignment> ucxAssignments() {
  if (settings().transport != TransportChoice::kUcx && settings().apiTransport != TransportChoice::kUcx) return {};
  const bool rdma = !chosenRdmaPorts(Transport::Machine::fromEnvironment()).empty();
  std::vector<Assignment> assignments;
  const auto addMissing = [&](std::span<const ucx::Variable> variables) {
    for (const ucx::Variable& each : variables) {
      if (!std::getenv(each.name)) assignments.push_back({each.name, each.value});
    }
  };
  addMissing(ucx::kQuietVariables);
  if (!rdma) addMissing(ucx::kTcpVariables);
  return assignments;
}

std::string pluginFolder() {
  const std::string folder = findPluginFolder();
  if (folder.find_first_of(":;") != std::string::npos) {
    throw Error(Error::kUsage, "LD_LIBRARY_PATH cannot hold the plugin's folder, ", folder,
                ", as it has a : or ; in it");
  }
  requireLoadable("the plugin", fs::path(folder) / kPluginFile, "ncclNetPlugin_v6");
  return folder;
}

Assignment libraryPathAssignment() {
  const std::string folder = pluginFolder();
  const char* const old = std::getenv("LD_LIBRARY_PATH");
  // An empty entry would mean the working directory.
  if (!old || !*old) return {"LD_LIBRARY_PATH", folder};
  return {"LD_LIBRARY_PATH", concat(old, ':').starts_with(folder + ':') ? old : concat(folder, ':', old)};
}

std::vector<Assignment> guardAssignments() {
  const fs::path folder = pluginFolder(), ours = folder / kEnvironmentPluginFile;
  requireLoadable("the environment plugin", ours, HUSHRING_ENV_ANSWERS);
  std::vector<Assignment> assignments = {
      {"NCCL_ENV_PLUGIN", ours.native().size() <= kLongestPluginName ? ours.string() : kEnvironmentPluginFile}};
  // Under an outer `hushring run` the variable names ours, and the site's is in HUSHRING_ENV_PLUGIN already.
  const std::string site = ncclSetting("NCCL_ENV_PLUGIN");
  if (!site.empty() && site != assignments[0].value && environmentValue("HUSHRING_ENV_PLUGIN").empty()) {
    assignments.push_back({"HUSHRING_ENV_PLUGIN", site});
  }
  if (settingIs("HUSHRING_GUARD", "off")) return assignments;
  requireLoadable("the guard", folder / guard::kLibraryFile, "hushring_guard_start");
  requireLoadable("the guard", fs::canonical(folder / guard::kLibraryFile).replace_filename(kGuardCoreFile));
  assignments.push_back({"LD_PRELOAD", withGuardFirst(folder / guard::kLibraryFile)});
  return assignments;
}

}  // namespace hushring::nccl
