#include "guard/preload/libc.h"

#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <pthread.h>

#include "base/loaded_object.h"

namespace hushring::guard {
namespace {

Libc functions;
bool beforeLibc, first;

// With RTLD_DEFAULT the search would begin in this library, which is linked with -Bsymbolic.
void* globalSymbol(const char* name) {
  static void* const program = dlopen(nullptr, RTLD_LAZY);
  return dlsym(program, name);
}

bool inProgram(const void* address) {
  const std::optional<LoadedObject> object = objectAt(address);
  return object && !*object->path;
}

// Loaded by dlopen, the guard passes calls to whatever was preloaded. An address in the program may be only a stub that
// jumps through an import, which leads back here.
template <class Function>
void find(Function& function, const char* name) {
  void* found = beforeLibc ? nullptr : globalSymbol(name);
  if (!found || inProgram(found)) found = dlsym(RTLD_NEXT, name);
  function = reinterpret_cast<Function>(found);
}

void findAll() {
  const char* const inLibc = gnu_get_libc_version();
  const std::optional<LoadedObject> earlier = findLoadedObject(
      [&](const LoadedObject& object) { return object.contains(&functions) || object.contains(inLibc); });
  beforeLibc = earlier && earlier->contains(&functions);
  const auto wraps = [&](const char* name) { return earlier && earlier->contains(globalSymbol(name)); };
  first = beforeLibc && wraps("connect") && wraps("listen");

#define HUSHRING_FIND(name) find(functions.name, #name)
  HUSHRING_FIND(accept);
  HUSHRING_FIND(accept4);
  HUSHRING_FIND(bind);
  HUSHRING_FIND(connect);
  HUSHRING_FIND(epoll_ctl);
  HUSHRING_FIND(execv);
  HUSHRING_FIND(execve);
  HUSHRING_FIND(execvp);
  HUSHRING_FIND(execvpe);
  HUSHRING_FIND(_exit);
  HUSHRING_FIND(getpeername);
  HUSHRING_FIND(getsockname);
  HUSHRING_FIND(getsockopt);
  HUSHRING_FIND(listen);
  HUSHRING_FIND(setsockopt);
#undef HUSHRING_FIND
}

}  // namespace

const Libc& libc() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, findAll);
  return functions;
}

bool preloaded() {
  libc();
  return beforeLibc;
}

bool wrapsFirst() { return preloaded() && first; }

}  // namespace hushring::guard
