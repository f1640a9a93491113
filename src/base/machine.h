// What this machine is called, and how much of it this rank may use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace hushring {

std::string hostName();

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

// The tightest CPU quota of this process's cgroup and its ancestors, v1 or v2. `root` prefixes /proc and /sys.
std::optional<double> cgroupQuota(const std::string& root = "");

enum class VectorUnit : uint8_t { kBaseline, kAvx2, kAvx512 };
VectorUnit widestVectorUnit() noexcept;

}  // namespace hushring
