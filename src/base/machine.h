// What this machine is called, and how much of it this rank may use.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace hushring {

std::string hostName();
// What peers call a process, as in "node7 pid 42".
std::string processName(const std::string& host, pid_t process);

struct CoreLimits {
  unsigned online = 1;
  unsigned affinity = 1;
  std::optional<double> quota;  // of the cgroup, in cores
  unsigned ranksOnNode = 1;

  // `gpus` stands in for the ranks on the node where no launcher says how many there are.
  static CoreLimits ofThisProcess(unsigned gpus = 1);

  // How many cores this rank may use: at least 1.
  unsigned usable() const;
};

// How many cores are in any of these processes' affinity masks. Nothing if one cannot be read.
std::optional<unsigned> coresOf(std::span<const pid_t> processes);

// The tightest CPU quota of this process's cgroup and its ancestors, v1 or v2. `root` prefixes /proc and /sys.
std::optional<double> cgroupQuota(const std::string& root = "");

enum class VectorUnit : uint8_t { kBaseline, kAvx2, kAvx512 };
VectorUnit widestVectorUnit() noexcept;

}  // namespace hushring
