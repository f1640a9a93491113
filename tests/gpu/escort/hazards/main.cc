// hazards SCENARIO | --list: runs a scenario's ranks on loopback, or lists "NAME NODES RANKS_PER_NODE" for each.
// The environment chooses NCCL's network. The exit status is that of the first rank to fail.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "gpu/escort/hazards/scenario.h"
#include "gpu/escort/hazards/taps.h"

namespace hazards {
namespace {

void runRank(const Scenario& scenario, Rank rank) {
  OK(prctl(PR_SET_PDEATHSIG, SIGKILL));  // when one rank fails, the others would wait for it forever
  OK(setenv("NCCL_HOSTID", ("node" + std::to_string(rank.rank / rank.ranksPerNode)).c_str(), 1));
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // keeps the lines of NCCL's log whole
  installTaps();
  rank.setUp();
  scenario.run(rank);
  rank.tearDown();
}

int run(const Scenario& scenario) {
  for (const char* fixed : {"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_RAS_ENABLE=0"}) {
    OK(putenv(const_cast<char*>(fixed)));
  }
  for (const char* setting : scenario.environment) OK(putenv(const_cast<char*>(setting)));
  void* const shared = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(shared != MAP_FAILED);

  const int ranks = scenario.nodes * scenario.ranksPerNode;
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child != 0) continue;
    runRank(scenario, {rank, ranks, scenario.ranksPerNode, *static_cast<Shared*>(shared)});
    return 0;
  }
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return 0;
}

}  // namespace
}  // namespace hazards

int main(int argc, char** argv) {
  using namespace hazards;
  const std::string wanted = argc == 2 ? argv[1] : "";
  for (const auto family : {blockingScenarios, overlapScenarios, communicatorScenarios, lateSendScenarios,
                            threadScenarios, mishapScenarios}) {
    for (const Scenario& scenario : family()) {
      if (wanted == scenario.name) return run(scenario);
      if (wanted == "--list") std::printf("%s %d %d\n", scenario.name.c_str(), scenario.nodes, scenario.ranksPerNode);
    }
  }
  if (wanted == "--list") return 0;
  std::fputs("usage: hazards SCENARIO | --list\n", stderr);
  return 2;
}
