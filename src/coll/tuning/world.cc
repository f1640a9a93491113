#include "tool/world.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <set>

#include "crypto/job_key.h"
#include "kernels/cuda_handles.h"

namespace hushring::perf {
namespace {

constexpr std::string_view kPurpose = "hushring-perf " HUSHRING_VERSION;
constexpr unsigned kMaxLocalRanks = 256, kMaxRanks = 1 << 16;
constexpr uint64_t kTorchPort = 29500;

struct Launcher {
  const char *rank, *size, *localRank, *localSize;
};

// Slurm comes last, since the others may run inside one of its steps.
constexpr Launcher kLaunchers[] = {
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"},
};

unsigned numberIn(const char* variable, unsigned least, unsigned most) {
  const std::optional<uint64_t> number = parseCount(environmentValue(variable));
  if (!number || *number < least || *number > most) {
    throw Error(Error::kUsage, variable, " is \"", printable(environmentValue(variable)),
                "\", but must be a number from ", least, " to ", most);
  }
  return *number;
}

std::string rootOf(const Options& options, bool oneMachine) {
  if (!options.rendezvous.empty()) return options.rendezvous;
  std::string host(environmentValue("MASTER_ADDR"));
  if (host.empty()) host = oneMachine ? "localhost" : firstHostOf(environmentValue("SLURM_STEP_NODELIST"));
  if (host.empty()) throw Error(Error::kUsage, "say where rank 0 runs, with --rendezvous HOST:PORT or MASTER_ADDR");
  // torchrun itself listens on MASTER_PORT.
  return concat(host, ':',
                1 + (environmentValue("MASTER_PORT").empty() ? kTorchPort : numberIn("MASTER_PORT", 1, 65534)));
}

World joinLaunched(const Options& options, const Launcher& launcher) {
  const unsigned size = numberIn(launcher.size, 1, kMaxRanks), rank = numberIn(launcher.rank, 0, size - 1);
  const unsigned localRank = numberIn(launcher.localRank, 0, size - 1);
  const bool oneMachine = parseCount(environmentValue(launcher.localSize)) == size;
  const std::string name = rootOf(options, oneMachine);
  Address root = tuning::resolve(name);
  if (rank > 0) return {{kPurpose, size, rank, root, settings().timeout}, localRank};
  // Debian gives a machine's own name this address, which the other nodes cannot reach.
  if (!oneMachine && root.host() == "127.0.1.1" && !name.starts_with("127.")) root.ip = {};
  return {{kPurpose, size, ListeningSocket(root, {root.port, root.port}), settings().timeout}, localRank};
}

void set(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

int awaitRanks(std::set<pid_t> running) {
  int result = 0;
  for (int status = 0; !running.empty();) {
    if (running.erase(wait(&status)) == 0 || status == 0 || result != 0) continue;
    if (WIFSIGNALED(status)) std::fprintf(stderr, "hushring-perf: a rank died: %s\n", strsignal(WTERMSIG(status)));
    result = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    usleep(200'000);  // the first to end is not always the one that knows the cause
    for (const pid_t other : running) kill(other, SIGKILL);
  }
  return result;
}

int runLocally(const Options& options, const std::function<int(World&)>& body) {
  const unsigned perNode = std::max(options.ranksPerNode, 1U), size = (options.nodes ? options.nodes : 2) * perNode;
  if (size > kMaxLocalRanks) throw Error(Error::kUsage, size, " local ranks are over the limit of ", kMaxLocalRanks);
  set("NCCL_SOCKET_IFNAME", "=lo");
  set("NCCL_RAS_ENABLE", "0");
  set("LOCAL_WORLD_SIZE", concat(size));  // all share this machine's cores
  if (environmentValue("HUSHRING_KEY_FILE").empty() && environmentValue("HUSHRING_KEY").empty()) {
    set("HUSHRING_KEY", std::string(asText(JobKey::generate().line())));
  }
  const tuning::Timeout timeout = settings().timeout;
  // Its end in any process closes the port for all, so each keeps its copy until the ranks have met.
  ListeningSocket listening({.ip = {127, 0, 0, 1}}, {});
  const Address root = listening.address();

  std::set<pid_t> children;
  for (unsigned rank = 0; rank < size; ++rank) {
    const pid_t child = fork();
    if (child < 0) throw Error(Error::kSystem, "cannot start rank ", rank, ": ", describeErrno());
    children.insert(child);
    if (child > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    set("NCCL_HOSTID", concat("node", rank / perNode));
    try {
      World world{rank == 0 ? tuning::Rendezvous(kPurpose, size, std::move(listening), timeout)
                            : tuning::Rendezvous(kPurpose, size, rank, root, timeout),
                  rank};
      return body(world);
    } catch (...) {
      return reportFailure(rank);
    }
  }
  return awaitRanks(std::move(children));
}

}  // namespace

int World::selectGpu() const {
  int count = 0;
  checkCuda(cudaGetDeviceCount(&count), "no usable GPU");
  const int device = static_cast<int>(rankOnMachine) % std::max(count, 1);
  checkCuda(cudaSetDevice(device), "no usable GPU");
  return device;
}

int runRanks(const Options& options, const std::function<int(World&)>& body) {
  const auto* launcher = std::ranges::find_if(kLaunchers, [](const Launcher& each) {
    return std::getenv(each.rank) && std::getenv(each.size) && std::getenv(each.localRank);
  });
  if (options.nodes || options.ranksPerNode || launcher == std::end(kLaunchers)) return runLocally(options, body);
  World world = joinLaunched(options, *launcher);
  try {
    return body(world);
  } catch (...) {
    return reportFailure(world.rank());
  }
}

int reportFailure(std::optional<unsigned> rank) noexcept {
  std::fprintf(stderr, "hushring-perf: %serror: %s\n", rank ? concat("rank ", *rank, ": ").c_str() : "",
               currentError().what());
  return 1;
}

std::string firstHostOf(std::string_view nodeList) {
  std::string host;
  for (size_t i = 0; i < nodeList.size() && nodeList[i] != ','; ++i) {
    if (nodeList[i] != '[') {
      host += nodeList[i];
      continue;
    }
    host += nodeList.substr(i + 1, nodeList.find_first_of(",-]", i) - i - 1);
    i = std::min(nodeList.find(']', i), nodeList.size());
  }
  return host;
}

}  // namespace hushring::perf
