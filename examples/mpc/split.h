// Which layers each stage of the pipeline gets.
#pragma once

#include <algorithm>
#include <vector>

struct Microseconds {
  long forward = 0, backward = 0;
};

using Times = std::vector<std::vector<Microseconds>>;  // of one microbatch, for each stage's GPU and each layer
using Split = std::vector<int>;                        // stage s has the layers from split[s] up to split[s + 1]

// The first microbatch passes every stage, and each of the others leaves one turn of the slowest stage later.
inline long stepTime(const Times& times, const Split& split, int microbatches) {
  long sum = 0;
  Microseconds slowest;
  for (size_t s = 0; s < times.size(); ++s) {
    Microseconds stage;
    for (int layer = split[s]; layer < split[s + 1]; ++layer) {
      stage.forward += times[s][layer].forward;
      stage.backward += times[s][layer].backward;
    }
    sum += stage.forward + stage.backward;
    slowest = {std::max(slowest.forward, stage.forward), std::max(slowest.backward, stage.backward)};
  }
  return sum + (microbatches - 1) * (slowest.forward + slowest.backward);
}

// Tries every split that begins as `split` does and leaves no stage empty. The two maxima may lie in different stages,
// so a best split need not be made of best parts.
inline Split bestSplit(const Times& times, int microbatches, Split split = {0}) {
  const int layers = static_cast<int>(times[0].size()), stagesAfter = static_cast<int>(times.size() - split.size());
  split.push_back(stagesAfter == 0 ? layers : split.back() + 1);
  if (stagesAfter == 0) return split;
  Split best;
  for (; split.back() + stagesAfter <= layers; ++split.back()) {
    const Split candidate = bestSplit(times, microbatches, split);
    if (best.empty() || stepTime(times, candidate, microbatches) < stepTime(times, best, microbatches))
      best = candidate;
  }
  return best;
}
