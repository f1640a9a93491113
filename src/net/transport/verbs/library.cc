#include "net/transport/verbs/library.h"

#include <dlfcn.h>

#include "base/error.h"

namespace hushring::verbs {
namespace {

template <class Function>
bool find(void* library, const char* name, Function& into) {
  into = reinterpret_cast<Function>(dlsym(library, name));
  return into != nullptr;
}

void require(bool found) {
  if (!found) throw Error(Error::kUsage, "the library is not libibverbs of rdma-core 28 or later: ", dlerror());
}

}  // namespace

Library::Library(const std::string& file) {
  void* const library = dlopen(file.empty() ? "libibverbs.so.1" : file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw Error(Error::kUsage, "libibverbs cannot be loaded: ", dlerror());
#define HUSHRING_FIND(name) require(find(library, #name, name));
  HUSHRING_VERBS_CALLS(HUSHRING_FIND)
#undef HUSHRING_FIND
  find(library, "ibv_reg_dmabuf_mr", ibv_reg_dmabuf_mr);
  // Before Linux 5.12 a fork could otherwise take a queue's pages from the NIC. It fails only where another user of the
  // library came first, and has decided for the process.
  ibv_fork_init();
}

}  // namespace hushring::verbs
