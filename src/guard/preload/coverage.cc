#include "guard/preload/coverage.h"

#include <execinfo.h>
#include <sys/auxv.h>

#include <cerrno>
#include <cstdlib>

#include "guard/preload/libc.h"
#include "guard/preload/mpi.h"
#include "guard/preload/seen.h"

namespace hushring::guard {
namespace {

using Text = std::string_view;

constexpr uint16_t kRasClientPort = 28028;

std::atomic<Scope> startedScope = kNothing;
Seen<256> withNccl, withoutNccl;  // the paths of the objects that have been searched

Scope scope() {
  if (equalInAnyCase(variable("HUSHRING_GUARD"), "off")) return kNothing;
  return preloaded() ? kEverything : startedScope.load();
}

Text trimmed(Text text) {
  constexpr Text kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return firstOf(text, text.find_last_not_of(kSpace) + 1);
}

Text fileName(Text path) {
  path.remove_prefix(path.rfind('/') + 1);
  return path;
}

template <class Predicate>
bool anyEntry(const char* listVariable, Predicate matches) {
  for (Text rest = variable(listVariable); !rest.empty();) {
    const size_t length = std::min(rest.find(','), rest.size());
    if (const Text entry = trimmed(firstOf(rest, length)); !entry.empty() && matches(entry)) return true;
    rest.remove_prefix(std::min(length + 1, rest.size()));
  }
  return false;
}

// "libzmq" names libzmq.so.5, and also libzmq-a430b4ce.so.5.2.5 of a wheel.
bool names(Text stem, Text file) {
  return file.starts_with(stem) && (file.size() == stem.size() || file[stem.size()] == '.' || file[stem.size()] == '-');
}

bool inList(const char* listVariable, const Library& library) {
  constexpr Text kFamilyWords[] = {"", "", "nccl", "torch", "zmq", "mpi"};
  return anyEntry(listVariable, [&](Text entry) {
    if (equalInAnyCase(entry, kFamilyWords[static_cast<int>(library.family)])) return true;
    if (library.program && (equalInAnyCase(entry, "program") || fileName(entry) == program_invocation_short_name)) {
      return true;
    }
    const Text name = library.name;
    return names(fileName(entry), name) ||
           (name.starts_with("lib") && names(fileName(entry), {name.data() + 3, name.size() - 3}));
  });
}

// The objects that open MPI's connections between ranks, apart from MPI's own library. Not those of PMIx and Open MPI's
// run-time, which talk to the launcher's daemons.
bool carriesMpi(Text name) {
  for (const Text stem : {"libmpi", "libmpich", "libopen-pal", "mca_btl_tcp", "libucs", "libuct", "libfabric"}) {
    if (names(stem, name)) return true;
  }
  return name.ends_with("-fi.so");  // a provider of libfabric's
}

Family familyOf(Text name) {
  if (names("libhushring", name) || names("libnccl-net-hushring", name)) return Family::kHushring;
  if (name == "hushring" || name == "hushring-perf") return Family::kHushring;
  if (name.starts_with("libnccl.so")) return Family::kNccl;
  for (const Text stem : {"libtorch", "libtorch_cpu", "libtorch_cuda", "libtorch_python", "libgloo", "libtensorpipe"}) {
    if (names(stem, name)) return Family::kTorch;
  }
  return names("libzmq", name) || names("_zmq", name) ? Family::kZeroMq : Family::kOther;
}

bool holdsNccl(const LoadedObject& object) {
  if (withNccl.has(object.path)) return true;
  if (withoutNccl.has(object.path)) return false;
  const bool found = !object.ncclBanner().empty();
  (found ? withNccl : withoutNccl).add(object.path);
  return found;
}

// Some builds of PyTorch open the store's sockets through a shared libuv, which others use for downloads.
std::optional<LoadedObject> torchBehind(const LoadedObject& libuv) {
  const auto isTorch = [](const LoadedObject& object) { return Library::named(object).family == Family::kTorch; };
  if (!findLoadedObject(isTorch)) return std::nullopt;
  void* frames[16];
  bool inLibuv = false;
  for (const void* frame : std::span(frames, backtrace(frames, std::size(frames)))) {
    if (libuv.contains(frame)) {
      inLibuv = true;
    } else if (inLibuv) {
      const std::optional<LoadedObject> caller = objectAt(frame);
      return caller && isTorch(*caller) ? caller : std::nullopt;
    }
  }
  return std::nullopt;
}

// `ncclras` and telnet talk to this port.
bool isRasClientPort(const Endpoint& endpoint) {
  const Text chosen = variable("NCCL_RAS_ADDR");
  return endpoint.loopback() && endpoint.port == (chosen.empty() ? kRasClientPort : Endpoint::portIn(chosen));
}

bool isOfThisMachine(const Endpoint& endpoint) {
  const sockaddr_in v4 = {.sin_family = AF_INET, .sin_addr = {endpoint.ip.s6_addr32[3]}};
  const sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_addr = endpoint.ip};
  const int probe = socket(endpoint.v4() ? AF_INET : AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const bool bound = (endpoint.v4() ? libc().bind(probe, reinterpret_cast<const sockaddr*>(&v4), sizeof v4)
                                    : libc().bind(probe, reinterpret_cast<const sockaddr*>(&v6), sizeof v6)) == 0;
  close(probe);
  return bound;
}

template <class Predicate>
bool anyOpenStore(uint16_t port, Predicate matches) {
  return anyEntry("HUSHRING_OPEN_STORES", [&](Text entry) {
    const std::optional<Endpoint> store = Endpoint::parse(entry);
    return store && store->port == port && matches(*store);
  });
}

}  // namespace

Library Library::named(const LoadedObject& object) {
  const bool program = !*object.path;
  const char* const path = program ? reinterpret_cast<const char*>(getauxval(AT_EXECFN)) : object.path;
  const Text name = fileName(path ? path : "");
  const Family family = familyOf(name);
  const bool mpi = family == Family::kOther && mpiWanted() && (carriesMpi(name) || isMpiLibrary(object));
  return {name, mpi ? Family::kMpi : family, program};
}

Library Library::at(const void* address) {
  const std::optional<LoadedObject> object = objectAt(address);
  if (!object) return {"generated code"};
  Library library = named(*object);
  if (names("libuv", library.name)) {
    if (const std::optional<LoadedObject> torch = torchBehind(*object)) return named(*torch);
  }
  // The store and Gloo are in libtorch_cpu, and NCCL never is.
  const bool mayHoldNccl =
      library.family == Family::kOther || (library.family == Family::kTorch && !names("libtorch_cpu", library.name));
  if (mayHoldNccl && holdsNccl(*object)) library.family = Family::kNccl;
  return library;
}

bool Library::listed() const {
  return family != Family::kHushring && (family != Family::kOther || inList("HUSHRING_SEAL", *this));
}

bool Library::covered() const {
  if (!active() || !listed() || inList("HUSHRING_NO_SEAL", *this)) return false;
  return scope() == kEverything || family == Family::kNccl || family == Family::kMpi || inList("HUSHRING_SEAL", *this);
}

bool Library::listensInClear(const Endpoint& own) const {
  if (family == Family::kNccl) return isRasClientPort(own);
  if (loopbackInClear()) return own.loopback();
  return family == Family::kTorch && anyOpenStore(own.port, [&](const Endpoint& store) {
           return own.wildcard() ? isOfThisMachine(store) : own.ipBytes() == store.ipBytes();
         });
}

bool Library::connectsInClear(const Endpoint& peer) const {
  // MPICH's own library dials its launcher, if it was not given a descriptor.
  if (family == Family::kMpi && peer.port == Endpoint::portIn(variable("PMI_PORT")) && isOfThisMachine(peer))
    return true;
  if (loopbackInClear()) return peer.loopback() || peer.wildcard();
  return family == Family::kTorch &&
         anyOpenStore(peer.port, [&](const Endpoint& store) { return peer.ipBytes() == store.ipBytes(); });
}

bool active() { return scope() != kNothing; }

const char* scopeName() {
  return preloaded() || startedScope == kEverything ? "on" : startedScope == kNcclOnly ? "nccl" : "absent";
}

void widenScope(Scope wanted) {
  for (Scope old = startedScope; old < wanted && !startedScope.compare_exchange_weak(old, wanted);) {
  }
}

Text variable(const char* name) {
  const char* const value = std::getenv(name);
  return trimmed(value ? value : "");
}

bool equalInAnyCase(Text a, Text b) {
  const auto lower = [](char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; };
  return std::ranges::equal(a, b, {}, lower, lower);
}

}  // namespace hushring::guard
