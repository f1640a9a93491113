#include "nccl/sockets.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <tuple>

#include "base/error.h"
#include "base/loaded_object.h"
#include "base/log.h"
#include "base/stats.h"

namespace hushring::nccl {
namespace {

namespace fs = std::filesystem;

bool guardCovers(const void* address) {
  void* const library = dlopen(guard::kLibraryFile, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return false;
  const auto covers = reinterpret_cast<int (*)(const void*)>(dlsym(library, "hushring_guard_covers"));
  const bool covered = covers && covers(address) == 1;
  dlclose(library);
  return covered;
}

// Leaving out another name, such as that of a program with NCCL linked in, is not taken to mean NCCL.
bool leftOutByName() {
  return std::ranges::any_of(split(environmentValue("HUSHRING_NO_SEAL"), ','), [](std::string_view entry) {
    entry.remove_prefix(entry.rfind('/') + 1);
    if (entry.starts_with("lib")) entry.remove_prefix(3);
    return entry == "nccl" || entry.starts_with("nccl.so");
  });
}

std::string whyUnguarded(const std::optional<NcclRelease>& release) {
  if (void* const library = dlopen(guard::kLibraryFile, RTLD_LAZY | RTLD_NOLOAD)) {
    dlclose(library);
    if (!environmentValue("HUSHRING_NO_SEAL").empty()) return "HUSHRING_NO_SEAL leaves out the file that holds it";
  }
  if (release && !loadsEnvironmentPlugins(*release)) {
    return concat("NCCL ", *release, " is older than 2.28.7, and does not load ", kEnvironmentPluginFile);
  }
  if (const std::string_view chosen = environmentValue("NCCL_ENV_PLUGIN"); !chosen.empty()) {
    return concat("with NCCL_ENV_PLUGIN=", printable(chosen), " it did not start Hushring's ", kEnvironmentPluginFile);
  }
  return concat("it did not start Hushring's ", kEnvironmentPluginFile, ", whose folder must lead LD_LIBRARY_PATH");
}

std::string guardBesideThisLibrary() {
  Dl_info self{};
  std::error_code ignored;
  if (!dladdr(kEnvironmentPluginFile, &self)) return guard::kLibraryFile;
  return fs::canonical(self.dli_fname, ignored).replace_filename(guard::kLibraryFile);
}

}  // namespace

bool loadsEnvironmentPlugins(const NcclRelease& release) {
  return std::tuple(release.major, release.minor, release.patch) >= std::tuple(2, 28, 7);
}

void requireGuardedSockets(const Settings& settings, const std::optional<NcclRelease>& release) {
  const auto isTorch = [](const LoadedObject& object) {
    return std::string_view(object.path).ends_with("/libtorch_cpu.so");
  };
  if (const std::optional<LoadedObject> torch = findLoadedObject(isTorch); torch && !guardCovers(torch->start())) {
    noteInClear("PyTorch's store");
  }
  const void* const nccl = callingNccl();
  if (!nccl || guardCovers(nccl)) return;
  if (!settings.guard || leftOutByName()) return noteInClear("NCCL's own sockets");
  throw Error(Error::kUsage, "NCCL's own sockets are not guarded: ", whyUnguarded(release),
              ". Start the job with `hushring run --`, or add the line `export LD_PRELOAD=",
              preloadEntry(guardBesideThisLibrary()),
              "`. HUSHRING_GUARD=off is for a control network that is protected otherwise");
}

std::string preloadEntry(const std::string& path) {
  return path.find_first_of(" :") == std::string::npos ? path : guard::kLibraryFile;
}

}  // namespace hushring::nccl
