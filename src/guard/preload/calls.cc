// The wrappers of libc's functions. Until a covered call has loaded the core, they only pass calls on.
#include "guard/preload/calls.h"

#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>

#include "base/guard_notes.h"
#include "guard/preload/epoll.h"
#include "guard/preload/libc.h"
#include "guard/preload/loading.h"
#include "guard/preload/notices.h"

namespace hushring::guard {
namespace {

std::atomic<const Core*> loadedCore;
std::atomic<bool> variablesAnswered;

const SocketCalls& calls() {
  const Core* const core = loadedCore;
  return core ? core->calls : libc();
}

void noteAuthenticPeer(const sockaddr& address) {
  if (const std::optional<Endpoint> peer = Endpoint::from(&address, sizeof(sockaddr_storage))) noteNode(*peer);
}

int refuse() {
  errno = EACCES;
  return -1;
}

bool isTcp(int socket) {
  constexpr int kMultipathTcp = 262;
  int protocol = 0, family = 0;
  socklen_t size = sizeof(int);
  return libc().getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &family, &size) == 0 &&
         (family == AF_INET || family == AF_INET6) &&
         libc().getsockopt(socket, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) == 0 &&
         (protocol == IPPROTO_TCP || protocol == kMultipathTcp);
}

Endpoint ownEndpoint(int socket) {
  sockaddr_storage storage{};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  libc().getsockname(socket, address, &size);
  return Endpoint::from(address, size).value_or(Endpoint{});
}

// Without libnccl-env.so, NCCL follows whatever the program has put in the environment.
bool wouldBypassPlugin(const Library& library) {
  if (library.family != Family::kNccl || variablesAnswered) return false;
  const std::string_view network = variable("NCCL_NET"), plugin = variable("NCCL_NET_PLUGIN");
  if (network.empty() ? plugin.find("hushring") != plugin.npos : equalInAnyCase(network, "hushring")) return false;
  warnOnce({"NCCL is stopped, as it would send in clear with NCCL_NET=\"", network, "\" and NCCL_NET_PLUGIN=\"", plugin,
            "\"; under `hushring run` both are hushring, and the program must leave them so"});
  return true;
}

// A process that opens no covered socket has no stats file yet, and one that has may be killed before the next write.
void recordUncovered() {
  static std::atomic<size_t> recorded;
  if (!hushring_guard_note(GuardNote::kUncovered, recorded) || variable("HUSHRING_STATS_FILE").empty()) return;
  for (size_t number = recorded; hushring_guard_note(GuardNote::kUncovered, number);) recorded = ++number;
  if (const Core* const core = loadCore()) core->recordStats();
}

int connectInClear(const Library& library, const Endpoint& peer, int socket, const sockaddr* address, socklen_t size) {
  const int result = libc().connect(socket, address, size), cause = errno;
  const bool opened = result == 0 || cause == EINPROGRESS || cause == EINTR;
  if (opened && !peer.loopback() && !peer.wildcard() && ownEndpoint(socket).ipBytes() != peer.ipBytes()) {
    if (library.family == Family::kHushring || library.covered()) {
      if (library.family == Family::kTorch) noteUncovered("PyTorch's store");
      noteNode(peer);
    } else {
      noteConnectionInClear(library, peer);
    }
    recordUncovered();
  }
  errno = cause;
  return result;
}

// A listener is sealed or not from its start, by the library that calls `listen`.
void warnOfForeignListener(const void* caller, int socket) {
  if (!active() || !isTcp(socket)) return;
  const Library library = Library::at(caller);
  // ZeroMQ's listeners and the open stores are in clear on purpose.
  if (library.covered() && !library.listensInClear(ownEndpoint(socket))) {
    noteUncovered(library.name);
    warnOnce({library.name, " accepts connections in clear, on a socket that was already listening when it got it"});
  }
  recordUncovered();  // also for a process that only serves, as one with NIXL may
}

void drain(bool closing) {
  if (const Core* const core = loadedCore) core->drain(closing);
}

// A handler that is added while exit() runs destructors comes after all of them, which may still write.
[[gnu::destructor]] void drainAtExit() {
  if (!loadedCore) return;
  const auto last = [](int, void*) {
    fcloseall();  // glibc's only flushes, as exit() would next
    drain(true);
  };
  if (on_exit(last, nullptr) != 0) drain(true);
}

}  // namespace

// Takes no lock, as the caller may be a constructor that holds the loader's.
const Core* loadCore() {
  if (const Core* const core = loadedCore) return core;
  void* const library = dlopen(corePath(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = library ? dlsym(library, "hushring_guard_core") : nullptr;
  if (!entry) {
    const char* const cause = dlerror();
    warnOnce({"the guard refuses to open sockets, as it cannot load its core: ", cause ? cause : corePath()});
    return nullptr;
  }
  const Host host = {HUSHRING_VERSION, libc(), replaceDescriptor, noteAuthenticPeer};
  const Core* const core = reinterpret_cast<decltype(&hushring_guard_core)>(entry)(&host);
  if (!core) warnOnce({"the guard refuses to open sockets, as ", corePath(), " is of another release or cannot start"});
  return loadedCore = core;
}

int listenFor(const void* caller, int socket, int backlog) {
  if (!active() || !isTcp(socket)) return calls().listen(socket, backlog);
  const Library library = Library::at(caller);
  if (wouldBypassPlugin(library)) return refuse();
  const Endpoint own = ownEndpoint(socket);
  if (!library.covered() || library.listensInClear(own)) return calls().listen(socket, backlog);
  // Of PyTorch's listeners, only the store's is on every address.
  const ListenerRules rules = {.anyAddress = library.family == Family::kTorch && own.wildcard(),
                               .loopbackInClear = library.loopbackInClear(),
                               .reportsLostOpening = library.family == Family::kNccl};
  noteCovered(library.name);
  const Core* const core = loadCore();
  return core ? core->listenSealed(socket, backlog, rules) : refuse();
}

int connectFor(const void* caller, int socket, const sockaddr* address, socklen_t size) {
  const std::optional<Endpoint> peer = Endpoint::from(address, size);
  if (!peer || !active() || !isTcp(socket)) return calls().connect(socket, address, size);
  const Library library = Library::at(caller);
  if (wouldBypassPlugin(library)) return refuse();
  if (!library.covered() || library.connectsInClear(*peer))
    return connectInClear(library, *peer, socket, address, size);
  noteCovered(library.name);
  const Core* const core = loadCore();
  return core ? core->connectSealed(socket, address, size, library.family == Family::kTorch) : refuse();
}

}  // namespace hushring::guard

using namespace hushring::guard;

#pragma GCC visibility push(default)
extern "C" {

void hushring_guard_start(int scope) {
  widenScope(static_cast<Scope>(std::clamp<int>(scope, kNothing, kEverything)));
  if (scope < kEverything || preloaded()) return;
  if (const std::optional<hushring::LoadedObject> hook = takerOfHook()) {
    warnOnce({Library::named(*hook).name,
              " hides from the guard what is loaded later, as a build for gprof does. Import ",
              "PyTorch and ZeroMQ before hushring.enable(), or use `hushring run`; otherwise they send in clear"});
  }
}

int hushring_guard_covers(const void* address) { return callsReachGuard(address) && Library::at(address).covered(); }

void hushring_guard_came_too_late(const char* what) {
  noteUncovered(what);
  recordUncovered();
}

void hushring_guard_variables_answered() { variablesAnswered = true; }

// AddressSanitizer's runtime otherwise ends a program in which another library was preloaded.
// NOLINTNEXTLINE(bugprone-reserved-identifier): the runtime's name
const char* __asan_default_options() { return "verify_asan_link_order=0"; }

int listen(int socket, int backlog) noexcept { return listenFor(__builtin_return_address(0), socket, backlog); }

int connect(int socket, const sockaddr* address, socklen_t size) {
  return connectFor(__builtin_return_address(0), socket, address, size);
}

int accept(int socket, sockaddr* address, socklen_t* size) {
  warnOfForeignListener(__builtin_return_address(0), socket);
  return loadedCore ? calls().accept4(socket, address, size, 0) : libc().accept(socket, address, size);
}

int accept4(int socket, sockaddr* address, socklen_t* size, int flags) {
  warnOfForeignListener(__builtin_return_address(0), socket);
  return calls().accept4(socket, address, size, flags);
}

int bind(int socket, const sockaddr* address, socklen_t size) noexcept { return calls().bind(socket, address, size); }

int getsockname(int socket, sockaddr* address, socklen_t* size) noexcept {
  return calls().getsockname(socket, address, size);
}

int getpeername(int socket, sockaddr* address, socklen_t* size) noexcept {
  return calls().getpeername(socket, address, size);
}

int getsockopt(int socket, int level, int option, void* value, socklen_t* size) noexcept {
  return calls().getsockopt(socket, level, option, value, size);
}

int setsockopt(int socket, int level, int option, const void* value, socklen_t size) noexcept {
  return calls().setsockopt(socket, level, option, value, size);
}

int epoll_ctl(int epoll, int operation, int descriptor, epoll_event* event) noexcept {
  const int result = libc().epoll_ctl(epoll, operation, descriptor, event);
  if (result == 0 && operation != EPOLL_CTL_DEL) rememberRegistration(epoll, descriptor, *event);
  return result;
}

void _exit(int status) {
  drain(true);
  libc()._exit(status);
  __builtin_unreachable();
}

void _Exit(int status) noexcept { _exit(status); }

// These may fail, so connections stay open.
int execv(const char* path, char* const arguments[]) noexcept {
  drain(false);
  return libc().execv(path, arguments);
}

int execve(const char* path, char* const arguments[], char* const environment[]) noexcept {
  drain(false);
  return libc().execve(path, arguments, environment);
}

int execvp(const char* file, char* const arguments[]) noexcept {
  drain(false);
  return libc().execvp(file, arguments);
}

int execvpe(const char* file, char* const arguments[], char* const environment[]) noexcept {
  drain(false);
  return libc().execvpe(file, arguments, environment);
}
}
#pragma GCC visibility pop
