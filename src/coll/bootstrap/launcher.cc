#include "coll/bootstrap/launcher.h"

#include "base/error.h"
#include "crypto/primitives.h"

namespace hushring {
namespace {

uint32_t numberIn(const Environment& environment, const char* name, uint32_t most) {
  const std::optional<uint64_t> number = parseCount(environment(name));
  if (!number || *number > most) {
    throw Error(Error::kUsage, name, " is \"", printable(environment(name)), "\", but must be a number up to ", most);
  }
  return *number;
}

// "gpu[07-09,12]b,login" begins with gpu07b.
std::string firstHost(std::string_view list) {
  std::string host;
  while (!list.empty() && list[0] != ',') {
    if (list[0] == '[') {
      host += list.substr(1, list.find_first_of("-,]") - 1);
      list.remove_prefix(std::min(list.find(']'), list.size() - 1));
    } else {
      host += list[0];
    }
    list.remove_prefix(1);
  }
  return host;
}

// Derives a port from the job's id, below Linux's ephemeral range.
uint16_t portForJob(std::string_view job) { return 20'000 + Reader(sha256({asBytes(job)})).number<uint32_t>() % 9'000; }

}  // namespace

Placement launcherPlacement(const Environment& environment) {
  for (const auto& [rank, ranks] : kRankVariables) {
    if (environment(rank).empty() || environment(ranks).empty()) continue;
    return {numberIn(environment, rank, INT32_MAX), numberIn(environment, ranks, INT32_MAX)};
  }
  throw Error(Error::kUsage,
              "no rank was given, and the environment has none from torchrun (RANK, WORLD_SIZE), mpirun or Slurm");
}

HostAndPort launcherRendezvous(const Environment& environment) {
  if (const std::string_view host = environment("MASTER_ADDR"); !host.empty() && !environment("MASTER_PORT").empty()) {
    // The launcher's store listens on MASTER_PORT itself. If Linux chose that port, it gives the adjacent ones to
    // outgoing connections, hence the offset of 2.
    return {std::string(host), static_cast<uint16_t>(numberIn(environment, "MASTER_PORT", UINT16_MAX - 2) + 2)};
  }
  const std::string_view ranks = environment("OMPI_COMM_WORLD_SIZE");
  if (!ranks.empty() && ranks == environment("OMPI_COMM_WORLD_LOCAL_SIZE")) {
    return {"127.0.0.1", portForJob(concat(environment("PMIX_NAMESPACE"), environment("OMPI_MCA_ess_base_jobid")))};
  }
  // Under mpirun, a Slurm step holds only its daemons, and rank 0 is on the job's first node.
  const bool mpirun = !ranks.empty() || environment("SLURM_STEP_NODELIST").empty();
  if (const std::string_view nodes = environment(mpirun ? "SLURM_JOB_NODELIST" : "SLURM_STEP_NODELIST");
      !nodes.empty()) {
    return {firstHost(nodes),
            portForJob(concat(environment("SLURM_JOB_ID"), '.', mpirun ? "" : environment("SLURM_STEP_ID")))};
  }
  throw Error(
      Error::kUsage,
      "no rendezvous was given, and the launcher does not say where rank 0 is; set HUSHRING_RENDEZVOUS=HOST:PORT");
}

}  // namespace hushring
