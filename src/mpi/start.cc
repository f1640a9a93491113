#include "mpi/start.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <filesystem>

#include "base/error.h"
#include "base/loaded_object.h"
#include "base/log.h"
#include "base/settings.h"
#include "mpi/variables.h"

namespace hushring::mpi {
namespace {

// A build may have both of ch4's network modules.
constexpr std::string_view kDevicesOfMpich[] = {"ch4:ucx",     "ch4:ofi",     "ch4:ucx ofi", "ch4:ofi ucx",
                                                "ch4:ucx,ofi", "ch4:ofi,ucx", "ch3:nemesis", "ch3:sock"};

class Library {
 public:
  // Its symbols become global, since the profiling library links no MPI.
  explicit Library(const char* path) : handle_(dlopen(path, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL)) {
    std::string text(1 << 16, '\0');  // beyond any MPI's MPI_MAX_LIBRARY_VERSION_STRING
    int length = 0;
    if (const auto describe = function<int(char*, int*)>("PMPI_Get_library_version")) describe(text.data(), &length);
    text.resize(text.find('\0'));
    std::ranges::replace(text, '\t', ' ');

    std::string name = text.empty() ? path : text.substr(0, text.find_first_of(",\n"));
    bool known = false;
    if (text.starts_with("Open MPI v")) {
      known = readVersion(text) && (major_ == 4 || major_ == 5);
    } else if (const size_t label = text.find("MPICH Device:");
               text.starts_with("MPICH Version:") && label != text.npos) {
      family_ = Family::kMpich;
      const std::string_view line = std::string_view(text).substr(label, text.find('\n', label) - label);
      const std::string_view device = trim(line.substr(line.find(':') + 1));
      known = readVersion(text) && (major_ == 3 || major_ == 4) && std::ranges::count(kDevicesOfMpich, device) > 0;
      name += concat(" on ", device);
      onUcx_ = device.find("ucx") != device.npos;
    }
    if (known) return;
    throw Error(Error::kUsage, "this MPI cannot be kept to TCP and shared memory: ", printable(name),
                ". Hushring can seal Open MPI 4 and 5, and MPICH 3 and 4 on UCX, libfabric or its own TCP");
  }

  Family family() const { return family_; }
  bool isMpichOnUcx() const { return onUcx_; }

  // As src/mpi/CMakeLists.txt names it.
  std::string profilingFile() const {
    return concat("libhushring-", family_ == Family::kOpenMpi ? "openmpi-" : "mpich-", major_, '.', minor_, ".so");
  }

  template <class Signature>
  Signature* function(const char* name) const {
    return reinterpret_cast<Signature*>(handle_ ? dlsym(handle_, name) : nullptr);
  }

  // Not by MPI_T, which would load every component.
  std::optional<std::string> parameterOfOpenMpi(const char* name) const {
    const auto find = function<int(const char*, int*)>("mca_base_var_find_by_name");
    const auto read = function<int(int, const void*, void*, const char**)>("mca_base_var_get_value");
    int index = 0;
    const char* const* value = nullptr;
    if (!find || !read || find(name, &index) != 0 || read(index, &value, nullptr, nullptr) != 0 || !value) return {};
    return *value ? *value : "";
  }

 private:
  bool readVersion(const std::string& text) {
    const size_t digit = std::min(text.find_first_of("0123456789"), text.size());
    const std::vector<std::string_view> parts = split(std::string_view(text).substr(digit), '.');
    if (parts.size() < 2) return false;
    major_ = parseCount(parts[0]).value_or(0);
    minor_ = parseCount(parts[1].substr(0, parts[1].find_first_not_of("0123456789"))).value_or(0);
    return true;
  }

  void* const handle_;
  Family family_ = Family::kOpenMpi;
  bool onUcx_ = false;
  uint64_t major_ = 0, minor_ = 0;
};

std::atomic<bool> delivered, worldWillMeet;

// The attribute that was set first is deleted last, after callbacks of the program's that may still communicate.
void meetInFinalize(const Library& mpich) {
  constexpr int kWorld = 0x44000000;  // in MPICH's ABI
  using Callback = int(int, int, void*, void*);
  static auto* const barrier = mpich.function<int(int)>("PMPI_Barrier");
  Callback* const meet = [](int, int, void*, void*) {
    delivered = barrier(kWorld) == 0;
    worldWillMeet = false;
    return 0;
  };
  int keyval = 0;
  mpich.function<int(void*, Callback*, int*, void*)>("PMPI_Comm_create_keyval")(nullptr, meet, &keyval, nullptr);
  mpich.function<int(int, int, void*)>("PMPI_Comm_set_attr")(kWorld, keyval, nullptr);
  worldWillMeet = true;
}

void meetInSession(const Library& mpich, int session) {
  constexpr int kNoInfo = 0x1c000000, kErrorsReturn = 0x54000001;  // in MPICH's ABI
  const auto groupOf = mpich.function<int(int, const char*, int*)>("PMPI_Group_from_session_pset");
  const auto create = mpich.function<int(int, const char*, int, int, int*)>("PMPI_Comm_create_from_group");
  int group = 0, comm = 0;
  if (groupOf(session, "mpi://WORLD", &group) != 0) return;
  if (create(group, "hushring", kNoInfo, kErrorsReturn, &comm) == 0) {
    delivered = mpich.function<int(int)>("PMPI_Barrier")(comm) == 0;
    mpich.function<int(int*)>("PMPI_Comm_free")(&comm);
  }
  mpich.function<int(int*)>("PMPI_Group_free")(&group);
}

template <class Body>
bool succeeds(Body body) noexcept {
  try {
    body();
    return true;
  } catch (const std::exception& error) {
    logFatal(error.what());
    return false;
  }
}

}  // namespace

bool admit(const char* library) noexcept {
  return succeeds([&] {
    settings();
    delivered = false;  // a session may start after the last one has ended
    for (const Variable& variable : confiningVariables(Library(library).family())) {
      if (!variable.note.empty()) logWarning(variable.note);
      if (setenv(variable.name.c_str(), variable.value.c_str(), 1) != 0) {
        throw Error(Error::kSystem, "cannot set ", variable.name, ": ", describeErrno());
      }
    }
  });
}

bool confirm(const char* library) noexcept {
  const bool sealed = succeeds([&] {
    const Library mpi(library);
    if (mpi.family() != Family::kOpenMpi) return;
    requireSealedSelection([&](const char* framework) { return mpi.parameterOfOpenMpi(framework); });
    std::vector<std::filesystem::path> files;
    findLoadedObject([&](const LoadedObject& object) { return files.emplace_back(object.path), false; });
    for (const std::filesystem::path& file : files) requireKnownComponent(file.filename().string());
  });
  if (sealed) return true;
  const auto abortJob = reinterpret_cast<int (*)(void*, int)>(dlsym(RTLD_DEFAULT, "PMPI_Abort"));
  if (abortJob) abortJob(dlsym(RTLD_DEFAULT, "ompi_mpi_comm_world"), 1);
  return false;
}

bool allDelivered() noexcept { return delivered; }

void endLastSession(const char* library, const void* session) noexcept {
  succeeds([&] {
    const Library mpi(library);
    if (mpi.isMpichOnUcx() && !worldWillMeet && session) meetInSession(mpi, *static_cast<const int*>(session));
  });
}

void startWorld(const char* library, const char* beside) noexcept {
  succeeds([&] {
    const Library mpi(library);
    if (mpi.isMpichOnUcx()) meetInFinalize(mpi);
    if (lowercase(environmentValue("HUSHRING_MPI")) == "guard") return;
    const std::filesystem::path folder = std::filesystem::path(beside).parent_path();
    const std::filesystem::path file = folder / mpi.profilingFile();
    // The C API is loaded first and by its path, so that an installation needs no run path.
    const bool built = std::filesystem::exists(file);
    void* const api = built ? dlopen((folder / "libhushring.so.0").c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
    void* const profiling = api ? dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
    if (void* const start = profiling ? dlsym(profiling, "hushring_mpi_start") : nullptr) {
      return reinterpret_cast<void (*)()>(start)();
    }
    logWarning("MPI is sealed, but runs its reductions itself: ",
               printable(built ? dlerror() : file.string() + " was not built"));
  });
}

}  // namespace hushring::mpi
