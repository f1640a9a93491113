#include "cli/named_files.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/profile.h"
#include "base/stats.h"

namespace hushring::cli {
namespace {

namespace fs = std::filesystem;

void checkStatsFile(const fs::path& file) {
  std::error_code ignored;
  const auto refuse = [&](int cause) {
    return Error(Error::kUsage, "HUSHRING_STATS_FILE: cannot write ", describeFailure(file, cause));
  };
  if (fs::is_directory(file, ignored)) throw refuse(EISDIR);
  // This mirrors replaceFile, which writes through a link or a device, and replaces a file by way of its folder.
  const bool writtenThrough = fs::exists(file, ignored) && !fs::is_regular_file(fs::symlink_status(file, ignored));
  if (access((writtenThrough ? file : fs::absolute(file).parent_path() / ".").c_str(), W_OK) != 0) throw refuse(errno);
}

// A vendor's library may need another that only the job will have loaded, such as PyTorch's CUDA runtime. So only a
// fault in the named file is an error.
void checkLibrary(const char* variable, const std::vector<std::string>& names) {
  std::string why;
  for (const std::string& name : names) {
    if (dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) return;
    why = dlerror();
    if (why.starts_with(name + ": ")) continue;
    return logWarning(variable, " names a library that does not load outside the job: ", printable(why));
  }
  throw Error(Error::kUsage, variable, " names a library that cannot be loaded: ", printable(why));
}

bool isPath(const std::string& library) { return library.find('/') != std::string::npos; }

// The settings as the plugin has them, and as the C API does if it has a transport of its own.
std::vector<Settings> namedTransports() {
  if (!settings().apiTransport) return {settings()};
  return {settings(), settings().forApi()};
}

}  // namespace

void checkNamedFiles() {
  const Settings& chosen = settings();
  if (!chosen.profile.empty() && !readableOnlyOnce(chosen.profile)) Profile::load(chosen.profile);
  if (!chosen.statsFile.empty()) checkStatsFile(statsPath(chosen.statsFile));
  for (const Settings& each : namedTransports()) {
    const std::string& library = each.transportLibrary;
    if (library.empty()) continue;
    std::vector<std::string> names = {library};
    if (each.transport == TransportChoice::kPlugin && library.find_first_of("/.") == std::string::npos) {
      names.push_back(concat("libnccl-net-", library, ".so"));
    }
    checkLibrary(each.transportVariable, names);
  }
  if (!chosen.innerCollNet.empty()) checkLibrary("HUSHRING_INNER_COLLNET", {chosen.innerCollNet});
}

std::vector<nccl::Assignment> absolutePathAssignments() {
  const Settings& chosen = settings();
  std::vector<nccl::Assignment> assignments;
  const auto add = [&](const char* name, const std::string& path, const std::string& prefix = "") {
    if (!path.empty()) assignments.push_back({name, prefix + fs::absolute(path).string()});
  };
  add("HUSHRING_KEY_FILE", chosen.keyFile);
  add("HUSHRING_AGGREGATOR_KEY_FILE", chosen.aggregatorKeyFile);
  add("HUSHRING_PROFILE", chosen.profile);
  // The loader searches for a name without a slash.
  if (isPath(chosen.innerCollNet)) add("HUSHRING_INNER_COLLNET", chosen.innerCollNet);
  for (const Settings& each : namedTransports()) {
    using enum TransportChoice;
    const char* const prefix = each.transport == kVerbs ? "verbs:" : each.transport == kUcx ? "ucx:" : "plugin:";
    if (isPath(each.transportLibrary)) add(each.transportVariable, each.transportLibrary, prefix);
  }
  if (!chosen.statsFile.empty() && chosen.statsFile[0] != '/') {
    std::string folder;  // with % escaped, since the setting is a pattern
    for (const char c : fs::current_path().string()) folder.append(c == '%' ? 2 : 1, c);
    assignments.push_back({"HUSHRING_STATS_FILE", fs::path(folder) / chosen.statsFile});
  }
  return assignments;
}

bool readableOnlyOnce(const std::string& path) {
  std::error_code ignored;
  return path == "/dev/stdin" || path.starts_with("/dev/fd/") || path.starts_with("/proc/self/") ||
         fs::is_other(path, ignored);
}

}  // namespace hushring::cli
