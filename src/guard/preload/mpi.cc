#include "guard/preload/mpi.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>

#include "guard/preload/calls.h"
#include "guard/preload/imports.h"
#include "guard/preload/loading.h"
#include "guard/preload/notices.h"
#include "mpi/interlock.h"

namespace hushring::guard {
namespace {

constexpr int kRefused = 16;  // MPI_ERR_OTHER in Open MPI, and MPI_ERR_INTERN in MPICH

// An argument of any MPI's: an int, a handle or a pointer. Each travels in one register.
using Word = uintptr_t;
using Start = int (*)(Word, Word, Word, Word);
constexpr std::string_view kStarts[] = {"PMPI_Init", "PMPI_Init_thread", "PMPI_Session_init"};
constexpr std::string_view kSessionEnd = "PMPI_Session_finalize";

std::array<std::atomic<void*>, std::size(kStarts)> starts;
std::atomic<void*> sessionEnd;
std::atomic<int> openSessions, endpoints;  // the second counts UCX's
// MPICH's strict_finalize fails while requests are pending. Their messages then come after the ranks have met.
std::atomic<bool> endIsRetried;

std::optional<LoadedObject> mpiLibrary() { return starts[0] ? objectAt(starts[0]) : std::nullopt; }

void releaseInterlock() {
  for (const char* const name : mpi::kInterlockVariables) {
    if (variable(name) == mpi::kInterlockValue) unsetenv(name);
  }
}

template <size_t kWhich>
int start(Word a, Word b, Word c, Word d) {
  const std::optional<LoadedObject> library = mpiLibrary();
  const Core* const core = loadCore();
  if (!library || !core) return kRefused;
  if (!Library::named(*library).covered()) {
    warnOnce({"MPI is stopped, as it would send in clear: HUSHRING_GUARD is off, or HUSHRING_NO_SEAL names it"});
    return kRefused;
  }
  releaseInterlock();  // again, since the program may have restored its environment
  if (!core->mpi.admit(library->path)) return kRefused;
  if (const int status = reinterpret_cast<Start>(starts[kWhich].load())(a, b, c, d)) return status;
  if (!core->mpi.confirm(library->path)) return kRefused;
  if (kStarts[kWhich] == "PMPI_Session_init") {
    ++openSessions;
  } else {
    core->mpi.startWorld(library->path, corePath());
  }
  return 0;
}

int endSession(void* session) {
  const bool last = openSessions.fetch_sub(1) == 1;
  // Without an endpoint to another rank there is nothing to flush, and the ranks need not end together.
  if (last && endpoints > 1 && !endIsRetried) {
    const std::optional<LoadedObject> library = mpiLibrary();
    if (const Core* const core = loadCore(); core && library) core->mpi.endLastSession(library->path, session);
  }
  const int status = reinterpret_cast<decltype(&endSession)>(sessionEnd.load())(session);
  if (status != 0) ++openSessions;
  endIsRetried = last && status != 0;
  return status;
}

int refuseSecond() {
  warnOnce({"this process has loaded two MPI libraries, and only the first can be sealed"});
  return kRefused;
}

constexpr char kConnect[] = "ucp_ep_create", kDisconnect[] = "ucp_disconnect_nb";

// From MPI's own dependencies, since a wheel may have loaded another copy of UCX.
void* ofUcx(const char* name) {
  const std::optional<LoadedObject> library = mpiLibrary();
  return dlsym(library ? dlopen(library->path, RTLD_LAZY | RTLD_NOLOAD) : RTLD_DEFAULT, name);
}

int8_t createEndpoint(void* worker, const void* parameters, void* endpoint) {
  static std::atomic<void*> create;
  if (!create) create = ofUcx(kConnect);
  ++endpoints;
  return reinterpret_cast<decltype(&createEndpoint)>(create.load())(worker, parameters, endpoint);
}

// See mpi/start.h. Null means that it is done, and UCX then closes the endpoint with its worker.
void* disconnect(void* endpoint) {
  --endpoints;
  if (const Core* const core = loadCore(); core && !endIsRetried && core->mpi.allDelivered()) return nullptr;
  return reinterpret_cast<decltype(&disconnect)>(ofUcx(kDisconnect))(endpoint);
}

// Takes the name with its P. The plain name goes too, so that another profiling tool stays in front.
bool redirectBoth(const LoadedObject& library, std::string_view name, void* function, const LoadedObject& exempt) {
  const bool plain = redirectFunction(library, {name.data() + 1, name.size() - 1}, function, exempt);
  if (redirectFunction(library, name, function, exempt) && plain) return true;
  warnOnce({"the guard cannot step in at ", name, " of ", library.path});
  return false;
}

void redirectStarts(const LoadedObject& library) {
  const std::optional<LoadedObject> earlier = mpiLibrary(), guard = objectAt(&starts);
  void* const ours[] = {reinterpret_cast<void*>(start<0>), reinterpret_cast<void*>(start<1>),
                        reinterpret_cast<void*>(start<2>)};
  // An earlier library may have been unloaded, and another object put in its place.
  const bool second = earlier && definitionIn(*earlier, kStarts[0]) == ours[0];
  if (!guard) return;
  bool complete = true;
  for (size_t i = 0; i < std::size(kStarts); ++i) {
    if (!second) starts[i] = definitionIn(library, kStarts[i]);
    complete &= redirectBoth(library, kStarts[i], second ? reinterpret_cast<void*>(refuseSecond) : ours[i], *guard);
  }
  if (second) return;
  if (complete) releaseInterlock();  // MPI_T_init_thread may read the variables before the start
  sessionEnd = definitionIn(library, kSessionEnd);
  redirectBoth(library, kSessionEnd, reinterpret_cast<void*>(endSession), *guard);
  rebindImports(library, [](const LoadedObject&, std::string_view name) {
    if (name == kConnect) return reinterpret_cast<void*>(createEndpoint);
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
  const std::optional<LoadedObject> hook = takerOfHook();
  if (!hook) return;
  warnOnce({Library::named(*hook).name,
            " hides from the guard what is loaded later, as a build for gprof does. An MPI ",
            "that is loaded so cannot be sealed. Open MPI and MPICH 4 then fail to start, and others send in clear"});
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
