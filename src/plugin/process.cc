#include "plugin/process.h"

#include "base/children.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/stats.h"
#include "nccl/nvlink.h"
#include "nccl/quirks.h"
#include "nccl/sockets.h"
#include "nccl/variables.h"

namespace hushring::plugin {
namespace {

std::atomic<Process*> instance;  // never destroyed: NCCL's threads may outlive the static destructors

// NCCL matches the variable against the names of our devices.
void translateBootstrapInterface(const Transport& transport) {
  constexpr const char* kVariable = "NCCL_OOB_NET_IFNAME";
  const auto namesPort = [&](const Interface& nic) {
    return transport.fabric && nic.name.find(':') != std::string::npos;
  };
  if (const char* const wanted = nccl::seenByNccl(kVariable); wanted && *wanted) {
    nccl::setVariable(kVariable, nccl::withDeviceNames(wanted, std::ranges::any_of(transport.nics, namesPort)));
  }
}

void warnIfForgotten(const nccl::NcclRelease& release) {
  const char* const references = nccl::seenByNccl("NCCL_NET_PLUGIN_REF_COUNT");
  if (!nccl::quirksOf(release).forgetsPluginName || (references && std::strtol(references, nullptr, 0) > 0)) return;
  logWarning("NCCL ", release,
             " will forget this plugin when its last communicator closes; set NCCL_NET_PLUGIN_REF_COUNT=1 or use "
             "`hushring run`");
}

}  // namespace

Process& Process::start(int abi) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (!instance || instance.load()->mark_.inherited()) instance = new Process(abi);
  return *instance;
}

Process& Process::get() {
  Process* process = instance;
  if (!process) throw Error(Error::kUsage, "the plugin was called before its init");
  return *process;
}

Process::Process(int abi) : collNet_(nccl::collNetEnabled()) {
  try {
    setUp(abi);
  } catch (...) {
    error_ = currentError();
    setStatsLabel("error", error_->what());
    logWarning(error_->what(), ". Nothing will be sent between nodes");
  }
  if (devices_.empty()) devices_ = devicesFor({{.name = "none"}}, 1);
  refreshStatsFile();
}

void Process::setUp(int abi) {
  guardAgainstForks();
  release_ = nccl::callingNcclRelease();
  nccl::closeBypasses();
  const Settings& chosen = settings();
  startStats(chosen);
  setStatsLabel("cipher", cipherName(chosen.cipher));

  nccl::requireGuardedSockets(chosen, release_);
  if (release_) {
    warnIfForgotten(*release_);
    nccl::noteNvlink(chosen);
  }
  if (chosen.hear && !collNet_) {
    logWarning(
        "HUSHRING_ALLREDUCE=hear needs CollNet, which NCCL has off, so allreduces are sealed with AES-GCM and not "
        "masked; set NCCL_COLLNET_ENABLE=1 or use `hushring run`");
  }

  const JobKey key = JobKey::fromSettings(chosen);
  // Before the engine: an inner plugin may set variables of NCCL's that bear on it.
  Transport transport = Transport::choose(chosen, configuredInterfaces(), Transport::Machine::fromEnvironment());
  translateBootstrapInterface(transport);
  stagingPlan_ = transport.planDeviceStaging(chosen);
  const nccl::EngineDecision engine = nccl::decideEngine(chosen, abi, release_, stagingPlan_);
  if (!engine.device && chosen.engine == EngineChoice::kAuto && gpusOfMachine(nccl::visibleGpus()) > 0) {
    nccl::warnOfHostEngine(engine.reason);
  }
  const unsigned gpus = chosen.engine == EngineChoice::kHost ? 1 : nccl::visibleGpus();
  const Network& network =
      network_.emplace(chosen, key, std::move(transport), CoreLimits::ofThisProcess(gpus).usable());
  network_->serveNccl();
  deviceEngine_ = engine.device;
  devices_ = devicesFor(network.interfaces(), collNet_ ? wantedLeaders(chosen, nccl::visibleGpus()) : 1);

  const char* const engineName = engine.device ? "device" : "host";
  setStatsLabel("engine", engineName);
  setStatsLabel("key_fingerprint", hex(key.fingerprint()));
  logInfo("version " HUSHRING_VERSION ", cipher ", cipherName(chosen.cipher), ", engine ", engineName, " (",
          engine.reason, "), transport ", network.describeTransport(), ", key fingerprint ", hex(key.fingerprint()),
          ", host threads ", network_->threadPool().helpers() + 1, " (", cipherLibraryName(fastestCipherLibrary()),
          ')');
}

Network& Process::network() {
  if (error_ || !network_) throw error_.value_or(Error(Error::kInternal, "the network is not set up"));
  mark_.requireSameProcess("communicator");
  return *network_;
}

const nccl::Gpu* Process::currentGpu() {
  network();
  const nccl::Gpu* const gpu = deviceEngine_ ? nccl::currentGpuOrHost(settings(), stagingPlan_) : nullptr;
  if (gpu) usesGpu_ = true;
  setStatsLabel("engine", usesGpu_ ? "device" : "host");
  return gpu;
}

Workspace& Process::workspace(const nccl::Gpu* gpu, size_t interface) {
  if (!gpu) return network().hostWorkspace(interface);
  const std::lock_guard lock(mutex_);
  // CollNet's leaders connect on NCCL's progress thread.
  const StagingGrowth growth{.pin = gpu->extendStaging, .onlyAhead = true};
  return workspaces_
      .try_emplace(gpu, gpu->staging, network().threadPool(interface), &gpu->engine, network().exposure(), growth,
                   gpu->onDevice)
      .first->second;
}

}  // namespace hushring::plugin
