#include "plugin/profiler/site.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/log.h"
#include "base/settings.h"
#include "nccl/variables.h"

namespace hushring::plugin::profiler {
namespace {

constexpr int kOldestVersion = 4, kNewestVersion = 6;
constexpr const char *kNccls = "NCCL_PROFILER_PLUGIN", *kOurs = "HUSHRING_PROFILER_PLUGIN";

struct Found {
  std::string file;
  void* library = nullptr;
};

// As NCCL searches.
Found open(const std::string& name) {
  std::vector<std::string> files = {name.empty() ? "libnccl-profiler.so" : name};
  if (!name.empty() && name.find('/') == std::string::npos) files.push_back("libnccl-profiler-" + name + ".so");
  for (const std::string& file : files) {
    const bool inProgram = lowercase(file) == "static_plugin";
    if (void* const library = dlopen(inProgram ? nullptr : file.c_str(), RTLD_NOW | RTLD_LOCAL)) return {file, library};
  }
  return {};
}

// Null if it has none of these versions.
std::pair<const Table*, int> newestTable(void* library, int newest) {
  for (int version = newest; version >= kOldestVersion; --version) {
    const void* const table = dlsym(library, concat("ncclProfiler_v", version).c_str());
    if (table) return {static_cast<const Table*>(table), version};
  }
  return {};
}

bool isOurs(const Table& table) { return table.name && std::string_view(table.name) == nccl::kNetworkName; }

void warnOfNoHook(const std::string& why) {
  logWarning(why, ", so no worker is launched beside NCCL's kernels, and the job may be slower");
}

}  // namespace

void takeProfilersPlace() {
  const char* const variable = nccl::seenByNccl(kNccls);
  const std::string name = variable ? variable : "";
  if (lowercase(name) == "none") return warnOfNoHook(concat(kNccls, "=none turns off the plugin's hook"));
  const Found site = open(name);
  if (!site.library) return;  // NCCL then looks in the net plugin
  const Table* const table = newestTable(site.library, kNewestVersion).first;
  if (!table) {
    dlclose(site.library);
    return warnOfNoHook(concat("the profiler ", printable(site.file), " is of no version from ", kOldestVersion, " to ",
                               kNewestVersion, " and keeps the place of the plugin's hook"));
  }
  Dl_info us{};
  if (isOurs(*table) || !dladdr(&kOldestVersion, &us)) return;
  // Both are inherited, so a child process finds the site's profiler too.
  nccl::setVariable(kOurs, site.file);
  nccl::setVariable(kNccls, std::filesystem::absolute(us.dli_fname));
}

const SiteProfiler* SiteProfiler::get(int version) {
  static const SiteProfiler* const instance = [&]() -> const SiteProfiler* {
    const std::string name(environmentValue(kOurs));
    if (name.empty()) return nullptr;
    const Found site = open(name);
    const auto [table, found] = site.library ? newestTable(site.library, version) : std::pair<const Table*, int>();
    if (!table || isOurs(*table)) {
      logWarning(kOurs, '=', printable(name), " names no other profiler of version ", kOldestVersion, " to ", version);
      return nullptr;
    }
    logInfo("passing profiler events on to ", printable(site.file), " (v", found, ')');
    return new SiteProfiler(*table, found);
  }();
  return instance;
}

nccl::Result SiteProfiler::init(void** context, uint64_t commId, int* mask, const char* name, int nodes, int ranks,
                                int rank, nccl::Logger logger) const {
  if (version_ > 4) return table_.init(context, commId, mask, name, nodes, ranks, rank, logger);
  const auto older = reinterpret_cast<InitV4>(reinterpret_cast<void (*)()>(table_.init));
  return older(context, mask, name, commId, nodes, ranks, rank, logger);
}

int SiteProfiler::knownTypes() const {
  return version_ == 4 ? kGroupApi - 1 : version_ == 5 ? 2 * kKernelLaunch - 1 : ~0;
}

// NCCL also sends the ancestors of the events that a profiler asks for.
bool SiteProfiler::wants(uint64_t type, int mask) const {
  constexpr uint64_t kUnderOperation = kProxyStep | kNetPlugin,
                     kUnderTask = kProxyOp | kUnderOperation | kKernelChannel;
  if (!(type & knownTypes())) return false;
  switch (type) {
    case kGroupApi:
      return mask & ~kProxyControl;
    case kCollApi:
      return mask & (type | kColl | kUnderTask | kCopyEngineEvents);
    case kP2pApi:
      return mask & (type | kP2p | kUnderTask);
    case kGroup:
      return mask & (type | kColl | kP2p | kUnderTask);
    case kColl:
    case kP2p:
      return mask & (type | kUnderTask);
    case kProxyOp:
      return mask & (type | kUnderOperation);
    case kProxyControl:
    case kKernelLaunch:
      return mask & type;
    default:
      return true;  // the hook's own mask never brings it
  }
}

void SiteProfiler::start(void* context, void** handle, Descriptor& event) const {
  if (version_ == 4 && event.type == kColl) event.parent = event.coll.group;
  if (version_ == 4 && event.type == kP2p) event.parent = event.p2p.group;
  table_.startEvent(context, handle, &event);
}

}  // namespace hushring::plugin::profiler
