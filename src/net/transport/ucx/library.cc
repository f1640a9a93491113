#include "net/transport/ucx/library.h"

#include <dlfcn.h>

#include "base/error.h"
#include "net/transport/ucx/variables.h"

namespace hushring::ucx {
namespace {

void* loadQuietly(const std::string& file) {
  if (void* loaded = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD)) return loaded;
  const auto quiet = setMissing(kQuietVariables);
  return dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
}

template <class Function>
void find(void* library, const char* name, Function& into) {
  into = reinterpret_cast<Function>(dlsym(library, name));
  if (!into) throw Error(Error::kUsage, "the library is not UCX 1.", Library::kOldestMinor, " or later: ", dlerror());
}

}  // namespace

Library::Library(const std::string& file) {
  void* const library = loadQuietly(file.empty() ? "libucp.so.0" : file);
  if (!library) throw Error(Error::kUsage, "UCX cannot be loaded: ", dlerror());
#define HUSHRING_FIND(name) find(library, #name, name);
  HUSHRING_UCX_CALLS(HUSHRING_FIND)
#undef HUSHRING_FIND
  unsigned major = 0, patch = 0;
  ucp_get_version(&major, &minor, &patch);
  version = concat(major, '.', minor, '.', patch);
  if (major != 1 || minor < kOldestMinor) {
    throw Error(Error::kUsage, "UCX is ", version, " here, and must be 1.", kOldestMinor, " or later");
  }
}

void Library::check(ucs_status_t status, std::string_view what) const {
  if (status != UCS_OK) throw Error(Error::kSystem, "UCX cannot ", what, ": ", ucs_status_string(status));
}

}  // namespace hushring::ucx
