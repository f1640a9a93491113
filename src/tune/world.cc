#include "tune/world.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <set>

#include "base/machine.h"
#include "coll/bootstrap/launcher.h"
#include "coll/bootstrap/rendezvous.h"
#include "kernels/cuda_handles.h"

namespace hushring::tuning {
namespace {

constexpr unsigned kMaxLocalRanks = 256;

// Not SLURM_NTASKS, which a batch script has too.
bool launched() {
  return std::ranges::any_of(std::array{"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"},
                             [](const char* name) { return !environmentValue(name).empty(); });
}

World joinLaunched(std::string_view purpose) {
  const auto [rank, size] = launcherPlacement(environmentValue);
  if (rank >= size || size > kMaxRanks) throw Error(Error::kUsage, "rank ", rank, " of ", size, " is impossible");
  const std::optional<HostAndPort> given = parseHostAndPort(settings().rendezvous);
  const HostAndPort where = given ? *given : launcherRendezvous(environmentValue);
  if (rank > 0) return {{purpose, size, rank, locate(where, settings().timeout), settings().timeout}, where};
  const Address listenAddress = rendezvousAddress(where, configuredInterfaces()[0].address);
  return {{purpose, size, ListeningSocket(listenAddress, {where.port, where.port}), settings().timeout}, where};
}

unsigned earlierRanksOnMachine(PlainBootstrap& ranks) {
  const std::vector<size_t> machines = ranks.allGather(std::hash<std::string>()(hostName()));
  return std::count(machines.begin(), machines.begin() + ranks.rank(), machines[ranks.rank()]);
}

void set(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

int awaitRanks(std::set<pid_t> running) {
  int result = 0;
  for (int status = 0; !running.empty();) {
    if (running.erase(wait(&status)) == 0 || status == 0 || result != 0) continue;
    if (WIFSIGNALED(status)) {
      std::fprintf(stderr, "%s: a rank died: %s\n", program_invocation_short_name, strsignal(WTERMSIG(status)));
    }
    result = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    usleep(200'000);  // the first to end is not always the one that knows the cause
    for (const pid_t other : running) kill(other, SIGKILL);
  }
  return result;
}

int runLocally(std::string_view purpose, LocalRanks local, const std::function<int(World&)>& body) {
  const unsigned perNode = std::max(local.perNode, 1U), size = (local.nodes ? local.nodes : 2) * perNode;
  if (size > kMaxLocalRanks) throw Error(Error::kUsage, size, " local ranks are over the limit of ", kMaxLocalRanks);
  set("NCCL_SOCKET_IFNAME", "=lo");
  set("NCCL_RAS_ENABLE", "0");
  unsetenv("HUSHRING_HOSTID");
  set("LOCAL_WORLD_SIZE", concat(size));  // all share this machine's cores
  if (environmentValue("HUSHRING_KEY_FILE").empty() && environmentValue("HUSHRING_KEY").empty()) {
    set("HUSHRING_KEY", std::string(asText(JobKey::generate().line())));
  }
  const Timeout timeout = settings().timeout;
  // Destroying the socket in any process closes the port for all, so each keeps its copy until every rank has
  // connected.
  ListeningSocket listening({.ip = {127, 0, 0, 1}}, {});
  const Address root = listening.address();
  // A communicator rebinds the port, while the ranks' connections still keep other programs off it.
  const int reusable = 1;
  setsockopt(listening.descriptor(), SOL_SOCKET, SO_REUSEADDR, &reusable, sizeof reusable);

  std::set<pid_t> children;
  for (unsigned rank = 0; rank < size; ++rank) {
    const pid_t child = fork();
    if (child < 0) throw Error(Error::kSystem, "cannot start rank ", rank, ": ", describeErrno());
    children.insert(child);
    if (child > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    set("NCCL_HOSTID", concat("node", rank / perNode));
    try {
      World world{rank == 0 ? PlainBootstrap(purpose, size, std::move(listening), timeout)
                            : PlainBootstrap(purpose, size, rank, root, timeout),
                  {root.host(), root.port}};
      return body(world);
    } catch (...) {
      return reportFailure(rank);
    }
  }
  return awaitRanks(std::move(children));
}

}  // namespace

World::World(PlainBootstrap met, HostAndPort where)
    : ranks(std::move(met)), address(std::move(where)), rankOnMachine(earlierRanksOnMachine(ranks)) {}

int World::selectGpu() const {
  int count = 0;
  checkCuda(cudaGetDeviceCount(&count), "no usable GPU");
  const int device = static_cast<int>(rankOnMachine) % std::max(count, 1);
  checkCuda(cudaSetDevice(device), "no usable GPU");
  return device;
}

int runRanks(std::string_view purpose, LocalRanks local, const std::function<int(World&)>& body) {
  if (local.nodes || local.perNode || !launched()) return runLocally(purpose, local, body);
  World world = joinLaunched(purpose);
  try {
    return body(world);
  } catch (...) {
    return reportFailure(world.rank());
  }
}

int reportFailure(std::optional<unsigned> rank) noexcept {
  std::fprintf(stderr, "%s: %serror: %s\n", program_invocation_short_name,
               rank ? concat("rank ", *rank, ": ").c_str() : "", currentError().what());
  return 1;
}

}  // namespace hushring::tuning
