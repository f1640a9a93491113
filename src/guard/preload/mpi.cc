#include "guard/preload/mpi.h"

#include <atomic>

#include "guard/preload/calls.h"
#include "guard/preload/imports.h"
#include "guard/preload/loading.h"
#include "guard/preload/notices.h"

namespace hushring::guard {
namespace {

constexpr int kRefused = 16;  // MPI_ERR_OTHER in Open MPI, and MPI_ERR_INTERN in MPICH

// An argument of any MPI's: an int, a handle or a pointer. Each travels in one register.
using Word = uintptr_t;
using Start = int (*)(Word, Word, Word, Word);
constexpr std::string_view kStarts[] = {"PMPI_Init", "PMPI_Init_thread", "PMPI_Session_init"};

std::array<std::atomic<void*>, std::size(kStarts)> starts;

std::optional<LoadedObject> mpiLibrary() { return starts[0] ? objectAt(starts[0]) : std::nullopt; }

template <size_t kWhich>
int start(Word a, Word b, Word c, Word d) {
  const std::optional<LoadedObject> library = mpiLibrary();
  const Core* const core = loadCore();
  if (!library || !core) return kRefused;
  if (!Library::named(*library).covered()) {
    warnOnce({"MPI is stopped, as it would send in clear: HUSHRING_GUARD is off, or HUSHRING_NO_SEAL names it"});
    return kRefused;
  }
  if (!core->mpi.admit(library->path)) return kRefused;
  if (const int status = reinterpret_cast<Start>(starts[kWhich].load())(a, b, c, d)) return status;
  if (!core->mpi.confirm(library->path)) return kRefused;
  if (kStarts[kWhich] != "PMPI_Session_init") core->mpi.startWorld(library->path, corePath());
  return 0;
}

int refuseSecond() {
  warnOnce({"this process has loaded two MPI libraries, and only the first can be sealed"});
  return kRefused;
}

constexpr std::string_view kDisconnect = "ucp_disconnect_nb";

// See mpi/start.h. Null means that it is done, and UCX then closes the endpoint with its worker.
void* disconnect(void* endpoint) {
  if (const Core* const core = loadCore(); core && core->mpi.allDelivered()) return nullptr;
  void* ofUcx = nullptr;
  findLoadedObject([&](const LoadedObject& object) { return (ofUcx = definitionIn(object, kDisconnect)) != nullptr; });
  return reinterpret_cast<decltype(&disconnect)>(ofUcx)(endpoint);
}

// Takes the name with its P. The plain name goes too, so that another profiling tool stays in front.
void redirectBoth(const LoadedObject& library, std::string_view name, void* function, const LoadedObject& exempt) {
  const bool plain = redirectFunction(library, {name.data() + 1, name.size() - 1}, function, exempt);
  if (!redirectFunction(library, name, function, exempt) || !plain) {
    warnOnce({"the guard cannot step in at ", name, " of ", library.path, ", which may then send in clear"});
  }
}

void redirectStarts(const LoadedObject& library) {
  const std::optional<LoadedObject> earlier = mpiLibrary(), guard = objectAt(&starts);
  void* const ours[] = {reinterpret_cast<void*>(start<0>), reinterpret_cast<void*>(start<1>),
                        reinterpret_cast<void*>(start<2>)};
  // An earlier library may have been unloaded, and another object put in its place.
  const bool second = earlier && definitionIn(*earlier, kStarts[0]) == ours[0];
  for (size_t i = 0; i < std::size(kStarts) && guard; ++i) {
    if (!second) starts[i] = definitionIn(library, kStarts[i]);
    redirectBoth(library, kStarts[i], second ? reinterpret_cast<void*>(refuseSecond) : ours[i], *guard);
  }
  rebindImports(library, [](const LoadedObject&, std::string_view name) {
    return name == kDisconnect ? reinterpret_cast<void*>(disconnect) : nullptr;
  });
}

// The profiling library's own imports were bound before this, and keep leading to MPI.
void redirectToProfiling(const LoadedObject& profiling, std::string_view name, void* function) {
  const std::optional<LoadedObject> library = mpiLibrary();
  char withP[64] = "P";
  if (!library || !name.starts_with("MPI") || name.size() >= sizeof withP - 1) return;
  std::ranges::copy(name, withP + 1);
  redirectBoth(*library, withP, function, profiling);
}

}  // namespace

bool mpiWanted() {
  static std::atomic<bool> wanted;
  const std::string_view value = variable("HUSHRING_MPI");
  if (!value.empty() && !equalInAnyCase(value, "off")) wanted = true;
  return wanted;
}

bool isMpiLibrary(const LoadedObject& object) { return starts[0] && object.contains(starts[0]); }

void warnIfMpiMayGoUnseen() {
  if (!mpiWanted() || !active() || starts[0]) return;
  const auto hook = findLoadedObject([](const LoadedObject& each) { return definitionIn(each, "__gmon_start__"); });
  if (!hook || hook->contains(&starts)) return;
  warnOnce({Library::named(*hook).name,
            " hides from the guard what is loaded later, as a build for gprof does. An MPI ",
            "that is loaded so is not checked, and sends in clear unless it is one that Hushring can seal"});
}

void redirectMpi(const LoadedObject& object) {
  if (!mpiWanted() || !active()) return;
  if (const void* const init = definitionIn(object, kStarts[0]); init && object.contains(init)) {
    redirectStarts(object);
  } else if (Library::named(object).family == Family::kHushring && definitionIn(object, "hushring_mpi_start")) {
    forEachDefinition(object, redirectToProfiling);
  }
}

}  // namespace hushring::guard
