// What an application does while one of NCCL's kernels waits for a late peer.
#pragma once

#include <string>
#include <vector>

#include "gpu/escort/hazards/rank.h"

namespace hazards {

struct Scenario {
  std::string name;
  void (*run)(Rank&);
  std::vector<const char*> environment;
  int nodes = 2, ranksPerNode = 1;
};
using Scenarios = std::vector<Scenario>;

inline constexpr char kOneQueue[] = "CUDA_DEVICE_MAX_CONNECTIONS=1";

Scenarios blockingScenarios();
Scenarios communicatorScenarios();
Scenarios lateSendScenarios();
Scenarios mishapScenarios();
Scenarios overlapScenarios();
Scenarios threadScenarios();

}  // namespace hazards
