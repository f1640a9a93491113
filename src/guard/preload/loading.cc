#include "guard/preload/loading.h"

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <utility>

#include "guard/preload/calls.h"
#include "guard/preload/imports.h"
#include "guard/preload/libc.h"
#include "guard/preload/mpi.h"
#include "guard/preload/notices.h"
#include "guard/preload/seen.h"

namespace hushring::guard {
namespace {

// A function that ends in `return connect(...)` jumps there, and the return address is then in its own caller. So each
// listed object is bound to entry points that know it.
constexpr size_t kEntryPoints = 32;
std::array<std::atomic<const void*>, kEntryPoints> ownerOfEntry;

template <size_t kEntry>
struct Entry {
  static int listen(int socket, int backlog) { return listenFor(ownerOfEntry[kEntry], socket, backlog); }
  static int connect(int socket, const sockaddr* address, socklen_t size) {
    return connectFor(ownerOfEntry[kEntry], socket, address, size);
  }
};

template <size_t... kEntries>
void* entryPoint(size_t entry, bool connects, std::index_sequence<kEntries...>) {
  void* const listens[] = {reinterpret_cast<void*>(Entry<kEntries>::listen)...};
  void* const connections[] = {reinterpret_cast<void*>(Entry<kEntries>::connect)...};
  return (connects ? connections : listens)[entry];
}

// Null once all are taken.
void* entryPointOf(const LoadedObject& object, bool connects) {
  for (size_t entry = 0; entry < kEntryPoints; ++entry) {
    if (const void* owner = nullptr;
        ownerOfEntry[entry].compare_exchange_strong(owner, object.start()) || owner == object.start()) {
      return entryPoint(entry, connects, std::make_index_sequence<kEntryPoints>());
    }
  }
  return nullptr;
}

// The library is linked with -Bsymbolic, so these are its own functions.
void* wrapperOf(const LoadedObject& object, std::string_view name) {
  if ((name == "listen" || name == "connect") && Library::named(object).listed()) {
    if (void* const own = entryPointOf(object, name == "connect")) return own;
  }
#define HUSHRING_OFFER(function) \
  if (name == #function) return reinterpret_cast<void*>(::function)
  HUSHRING_OFFER(accept);
  HUSHRING_OFFER(accept4);
  HUSHRING_OFFER(bind);
  HUSHRING_OFFER(connect);
  HUSHRING_OFFER(epoll_ctl);
  HUSHRING_OFFER(execv);
  HUSHRING_OFFER(execve);
  HUSHRING_OFFER(execvp);
  HUSHRING_OFFER(execvpe);
  HUSHRING_OFFER(_exit);
  HUSHRING_OFFER(_Exit);
  HUSHRING_OFFER(getpeername);
  HUSHRING_OFFER(getsockname);
  HUSHRING_OFFER(getsockopt);
  HUSHRING_OFFER(listen);
  HUSHRING_OFFER(setsockopt);
#undef HUSHRING_OFFER
  return nullptr;
}

std::atomic<unsigned long long> loadsSeen;
std::atomic<bool> started, rebindingFailed;
Seen<4096> rebound;  // the objects' paths
char ownPath[PATH_MAX + 32];

void rebind(const LoadedObject& object) {
  const Library library = Library::named(object);
  // Preloading reaches the objects that a process starts with. A later one may be loaded with RTLD_DEEPBIND.
  const bool reached = preloaded() && !library.listed() && !(started && wrapsFirst());
  if (reached || object.contains(&loadsSeen)) return;
  if (rebindImports(object, wrapperOf)) {
    rebound.add(object.path);
    return;
  }
  rebindingFailed = true;
  noteUncovered(library.name);
  warnOnce({"the guard cannot change the imports of ", library.name, ", whose sockets may stay in clear"});
}

// Calls `visit` for at least the objects that came since the last call. They are at the end of the loader's list.
void forNewObjects(void (*visit)(const LoadedObject&)) {
  unsigned long long loads = 0;
  const auto readLoads = [](dl_phdr_info* info, size_t, void* into) {
    *static_cast<unsigned long long*>(into) = info->dlpi_adds;
    return 1;
  };
  dl_iterate_phdr(readLoads, &loads);
  const unsigned long long added = loads - loadsSeen.exchange(loads);
  if (added == 0) return;
  size_t remaining = 0;
  findLoadedObject([&](const LoadedObject&) { return ++remaining == 0; });
  findLoadedObject([&](const LoadedObject& object) {
    if (remaining-- <= added) visit(object);
    return false;
  });
}

// A relative path would be wrong after a chdir, and the root may change too, so this runs at the start.
void findCore() {
  const std::optional<LoadedObject> own = objectAt(&loadsSeen);
  if (!own || !realpath(own->path, ownPath)) return;
  constexpr char kCoreFile[] = "libhushring-guard-core.so";
  std::memcpy(std::strrchr(ownPath, '/') + 1, kCoreFile, sizeof kCoreFile);
}

void onLoad() {
  const int cause = errno;
  if (!*ownPath) findCore();
  libc();
  forNewObjects([](const LoadedObject& object) {
    redirectMpi(object);
    rebind(object);
    if (!equalInAnyCase(variable("HUSHRING_GUARD"), "off")) noteLoaded(object);
  });
  errno = cause;
}

[[gnu::constructor]] void onStart() {
  onLoad();
  warnIfMpiMayGoUnseen();
  started = true;
}

}  // namespace

bool callsReachGuard(const void* address) {
  const std::optional<LoadedObject> object = objectAt(address);
  return object && !rebindingFailed && (wrapsFirst() || rebound.has(object->path));
}

std::optional<LoadedObject> takerOfHook() {
  const auto first = findLoadedObject([](const LoadedObject& each) { return definitionIn(each, "__gmon_start__"); });
  return first && !first->contains(&loadsSeen) ? first : std::nullopt;
}

const char* corePath() { return *ownPath ? ownPath : "libhushring-guard-core.so"; }

}  // namespace hushring::guard

extern "C" [[gnu::visibility("default")]] void hushring_guard_loaded() { hushring::guard::onLoad(); }

// The start-up code of every object calls this hook of gprof's if anyone defines it: after relocation, before the
// constructors, and under the loader's lock. Wrapping dlopen instead would change which paths it searches.
// NOLINTNEXTLINE(bugprone-reserved-identifier): glibc's name
extern "C" [[gnu::visibility("default")]] void __gmon_start__() { hushring::guard::onLoad(); }
