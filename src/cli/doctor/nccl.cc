// The checks of NCCL, and of what it asks of the GPUs.
#include <dlfcn.h>

#include <cstdio>
#include <filesystem>

#include "cli/doctor/checks.h"
#include "crypto/aead.h"
#include "kernels/device_engine.h"
#include "kernels/helper/spawn.h"
#include "nccl/device_conditions.h"
#include "nccl/device_mode.h"
#include "nccl/job_environment.h"
#include "nccl/nvlink.h"
#include "nccl/quirks.h"
#include "nccl/sockets.h"
#include "nccl/variables.h"
#include "net/transport/nccl_configuration.h"

namespace hushring::cli {
namespace {

constexpr int kOldestMinor = 18;
constexpr size_t kSelfTestPoolBytes = 1 << 20;

// PyTorch's wheels use the NCCL beside them, whatever the system has.
std::string ncclOfPython() {
  // NOLINTNEXTLINE(bugprone-command-processor): the command is a constant
  FILE* const python = popen("python3 -c 'import sys; print(*sys.path, sep=chr(10))' 2>/dev/null </dev/null", "r");
  if (!python) return {};
  std::string folders;
  for (int c; (c = std::fgetc(python)) != EOF;) folders += static_cast<char>(c);
  pclose(python);
  for (const std::string_view folder : split(folders, '\n')) {
    std::string file = concat(folder, "/nvidia/nccl/lib/libnccl.so.2");
    if (std::error_code ignored; std::filesystem::exists(file, ignored)) return file;
  }
  return {};
}

int countGpus() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

}  // namespace

void checkNccl(Report& report, NodeFacts& node, const std::string& library) {
  std::string file = library.empty() ? ncclOfPython() : library;
  // The loader would search for a bare name.
  if (std::error_code ignored; std::filesystem::exists(file, ignored)) file = std::filesystem::absolute(file);
  void* const loaded = dlopen(file.empty() ? "libnccl.so.2" : file.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (!loaded && library.empty()) {
    return report.add(Health::kWarning, concat("found none that loads (", dlerror(), "); the job may bring its own"),
                      "give --nccl the libnccl.so.2 that the job loads");
  }
  if (!loaded) throw Error(Error::kUsage, "cannot load NCCL: ", dlerror());
  void* const function = dlsym(loaded, "ncclGetVersion");
  int code = 0;
  Dl_info found{};
  if (!function || reinterpret_cast<int (*)(int*)>(function)(&code) != 0 || !dladdr(function, &found)) {
    throw Error(Error::kUsage, file, " is not NCCL");
  }
  const int major = code < 10000 ? 1000 : 10000;  // the code grew a digit with 2.9
  const nccl::NcclRelease release =
      node.ncclRelease.emplace(nccl::NcclRelease{code / major, code % major / 100, code % 100});
  const std::string what = concat("NCCL ", release, " in ", found.dli_fname);
  const std::string fix = concat("use NCCL 2.", kOldestMinor, " to 2.", nccl::kNewestTestedMinor,
                                 ", or give --nccl the library that the job loads");
  if (std::pair(release.major, release.minor) < std::pair(2, kOldestMinor)) {
    report.add(Health::kFailure, what + " is too old for the plugin", fix);
  } else if (release.major > 2 || release.minor > nccl::kNewestTestedMinor) {
    report.add(Health::kWarning, what + " is newer than any that was tested, and may have new ways around a plugin",
               fix);
  } else {
    report.add(Health::kOk, concat(what, ", net ABI v", nccl::netAbiOf(release)));
  }
}

void checkPlugin(Report& report) {
  report.add(Health::kOk, concat("NCCL will load ", nccl::pluginFolder(), "/libnccl-net-hushring.so"));
  try {
    report.add(Health::kOk, concat("the device engine's copy helper is ", helper::findProgram()));
  } catch (const Error& missing) {
    report.add(Health::kWarning, missing.what(), "install it beside the plugin; until then GPUs get the host engine");
  }
  nccl::warnOfVendorPlugin();
}

void checkGuard(Report& report, const NodeFacts& node) {
  constexpr const char* kUseTheCommand = "start it with `hushring run --`, or after `eval \"$(hushring env)\"`";
  const std::vector<nccl::Assignment> assignments = nccl::guardAssignments();
  if (!settings().guard) {
    return report.add(Health::kWarning, "it is off, so NCCL's own sockets, PyTorch's and ZeroMQ's stay in clear",
                      "unset HUSHRING_GUARD, unless the control network is protected otherwise");
  }
  report.add(Health::kOk, concat("`hushring run` will preload ", nccl::pluginFolder(), '/', guard::kLibraryFile));
  for (const char* variable : {"HUSHRING_NO_SEAL", "HUSHRING_OPEN_STORES"}) {
    if (const std::string_view list = environmentValue(variable); !list.empty()) {
      report.add(Health::kWarning, concat(variable, " leaves ", printable(list), " in clear"),
                 concat("unset ", variable));
    }
  }
  if (node.ncclRelease && !nccl::loadsEnvironmentPlugins(*node.ncclRelease)) {
    report.add(Health::kNote,
               concat("NCCL ", *node.ncclRelease, " does not load ", nccl::kEnvironmentPluginFile,
                      ", so a job that only names the plugin stops"),
               kUseTheCommand);
  }
  if (const auto site = std::ranges::find(assignments, "HUSHRING_ENV_PLUGIN", &nccl::Assignment::name);
      site != assignments.end()) {
    report.add(Health::kNote,
               concat("NCCL_ENV_PLUGIN=", printable(site->value), " keeps NCCL from loading Hushring's ",
                      nccl::kEnvironmentPluginFile, ", so a job that only names the plugin stops"),
               kUseTheCommand);
  }
}

void checkNvlink(Report& report) {
  if (nccl::inNvlinkDomain()) return report.add(Health::kNote, nccl::describeNvlink(settings()));
  report.add(Health::kOk, "no GPU here has NVLink to other nodes");
}

void checkBypasses(Report& report) {
  std::vector<nccl::NcclVariable> variables = nccl::ncclVariables();
  if (nccl::hearWanted()) std::ranges::move(nccl::collNetVariables(), std::back_inserter(variables));
  std::string unset;
  for (const nccl::NcclVariable& variable : variables) {
    if (const std::string note = variable.describeOverride(); !note.empty()) {
      report.add(Health::kNote, "`hushring run` will be " + note, concat("unset ", variable.name));
    } else if (environmentValue(variable.name).empty() && std::string_view(variable.name).starts_with("NCCL_")) {
      unset += concat(' ', variable.name);
    }
    setenv(variable.name, variable.value.c_str(), 1);
  }
  if (unset.empty()) {
    report.add(Health::kOk, "NCCL's other ways between nodes are closed");
  } else {
    report.add(Health::kNote, "a job that does not load the plugin may send in clear, for want of" + unset,
               "start it with `hushring run --`, or after `eval \"$(hushring env)\"`");
  }
  // NCCL puts its files' variables into the environment, where they reach the plugin too.
  for (const auto& [name, value] : ncclConfiguration()) setenv(name.c_str(), value.c_str(), 0);
  nccl::warnIfLl128IsForced();
}

void checkEngine(Report& report, NodeFacts& node, const Settings& settings) {
  const std::optional<nccl::NcclRelease>& found = node.ncclRelease;
  const nccl::NcclRelease release = found.value_or(nccl::NcclRelease{2, nccl::kNewestTestedMinor, 0});
  const std::string host = concat("host, with ", cipherLibraryName(fastestCipherLibrary()), ": ");
  const int gpus = settings.engine == EngineChoice::kHost ? 0 : countGpus();
  if (gpus == 0) {
    const nccl::EngineDecision decision = nccl::decideEngine(settings, nccl::netAbiOf(release), release);
    if (settings.engine == EngineChoice::kHost) return report.add(Health::kOk, host + decision.reason);
    return report.add(Health::kNote, host + decision.reason,
                      "if this node has a GPU, check its driver and CUDA_VISIBLE_DEVICES");
  }
  const auto plan = node.network ? node.network->transport().planDeviceStaging(settings) : DeviceStagingPlan();
  for (int gpu = 0; gpu < gpus; ++gpu) {
    if (const cudaError_t status = cudaSetDevice(gpu); status != cudaSuccess) {
      report.add(Health::kWarning, concat("GPU ", gpu, " cannot be used now: ", cudaGetErrorString(status)),
                 "free it, or leave it out of CUDA_VISIBLE_DEVICES");
      continue;
    }
    const nccl::EngineDecision decision = nccl::decideEngine(settings, nccl::netAbiOf(release), release, plan);
    if (decision.device) {
      node.gpus[gpu] = &nccl::currentGpu(settings, plan);
      report.add(Health::kOk, concat("GPU ", gpu, ": device: ", decision.reason, found ? "" : ", which is assumed"));
    } else {
      report.add(Health::kNote, concat("GPU ", gpu, ": ", host, decision.reason),
                 "none is needed; remove that cause to seal on the GPU");
    }
  }
}

// A check of its own, not part of checkEngine, since the C API uses the kernels without NCCL.
void checkKernels(Report& report) {
  const int gpus = settings().engine == EngineChoice::kHost ? 0 : countGpus();
  if (gpus == 0) report.add(Health::kNote, "not tested, as no GPU is in use");
  for (int gpu = 0; gpu < gpus; ++gpu) {
    try {
      const CudaDeviceGuard selected(gpu);
      cudaDeviceProp properties{};
      checkCuda(cudaGetDeviceProperties(&properties, gpu), "cudaGetDeviceProperties");
      DeviceEngine(gpu, kSelfTestPoolBytes).selfTest();
      report.add(Health::kOk, concat("GPU ", gpu, " (", properties.name, ") passes the self-test"));
    } catch (const Error& error) {
      report.add(Health::kWarning, concat("GPU ", gpu, " fails the self-test: ", error.what()),
                 "update the driver, or build for this GPU; until then only the host engine works on it");
    }
  }
}

}  // namespace hushring::cli
