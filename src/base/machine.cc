#include "base/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>
#include <vector>

#include "base/file.h"
#include "base/settings.h"
#include "base/text.h"

namespace hushring {
namespace {

std::optional<double> quotaIn(const std::filesystem::path& folder) {
  const std::string text = readSystemFile(folder / "cpu.max")
                               .value_or(readSystemFile(folder / "cpu.cfs_quota_us").value_or("") + ' ' +
                                         readSystemFile(folder / "cpu.cfs_period_us").value_or(""));
  const auto fields = split(text, ' ');
  if (fields.size() != 2) return std::nullopt;
  const auto quota = parseCount(fields[0]), period = parseCount(fields[1]);  // "max" and -1 mean none
  if (!quota || !period || *period == 0) return std::nullopt;
  return static_cast<double>(*quota) / static_cast<double>(*period);
}

unsigned launcherRanksOnNode(unsigned fallback) {
  for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                           "SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"}) {
    const std::string_view value = environmentValue(name);  // Slurm writes "8(x2),4"
    unsigned ranks = 0;
    std::from_chars(value.begin(), value.end(), ranks);
    if (ranks > 0) return ranks;
  }
  return std::max(fallback, 1U);
}

}  // namespace

std::string hostName() {
  char name[256] = {};
  return gethostname(name, sizeof name - 1) == 0 ? name : "unknown";
}

std::string processName(const std::string& host, pid_t process) { return concat(host.substr(0, 44), " pid ", process); }

std::optional<unsigned> coresOf(std::span<const pid_t> processes) {
  std::array<cpu_set_t, 8> any{}, own{};
  for (const pid_t process : processes) {
    if (sched_getaffinity(process, sizeof own, own.data()) != 0) return std::nullopt;
    CPU_OR_S(sizeof any, any.data(), any.data(), own.data());
  }
  return CPU_COUNT_S(sizeof any, any.data());
}

std::optional<double> cgroupQuota(const std::string& root) {
  std::optional<double> tightest;
  const std::string memberships = readSystemFile(root + "/proc/self/cgroup").value_or("");
  for (const std::string_view line : split(memberships, '\n')) {  // id:controllers:path
    const size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == std::string_view::npos) continue;
    const std::string controllers(line.substr(first + 1, second - first - 1));
    if (!controllers.empty() && std::ranges::count(split(controllers, ','), "cpu") == 0) continue;
    const std::filesystem::path mount = root + "/sys/fs/cgroup/" + controllers;
    for (auto group = std::filesystem::path(line.substr(second + 1)).relative_path();; group = group.parent_path()) {
      if (const auto quota = quotaIn(mount / group)) tightest = std::min(*quota, tightest.value_or(*quota));
      if (group.empty()) break;
    }
  }
  return tightest;
}

CoreLimits CoreLimits::ofThisProcess(unsigned gpus) {
  const auto cores = static_cast<unsigned>(std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L));
  return {cores, coresOf(std::array<pid_t, 1>{0}).value_or(cores), cgroupQuota(), launcherRanksOnNode(gpus)};
}

unsigned CoreLimits::usable() const {
  // An affinity mask wider than a rank's share of the node is assumed to be shared by all ranks, as is the quota.
  double cores = std::min<double>(affinity, static_cast<double>(online) / ranksOnNode);
  if (quota) cores = std::min(cores, *quota / ranksOnNode);
  return std::max(static_cast<unsigned>(cores), 1U);
}

VectorUnit widestVectorUnit() noexcept {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {  // every such processor has F16C
    const bool avx512 =
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? VectorUnit::kAvx512 : VectorUnit::kAvx2;
  }
#endif
  return VectorUnit::kBaseline;
}

}  // namespace hushring
