// The cost models' parameters: the defaults, or what `hushring tune` measured. docs/guide/tuning.md has the format.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/settings.h"

namespace hushring {

// Rates are in GB/s, and times in microseconds.

// t threads or blocks seal s bytes in a + s / (A + B (t - 1)).
struct SealCost {
  double setUp = 0;      // a
  double firstRate = 1;  // A
  double addedRate = 0;  // B

  double microseconds(double bytes, unsigned ways) const {
    return setUp + bytes / (1e3 * (firstRate + addedRate * (ways - 1)));
  }
};

// Fitted separately for small, medium and large chunks.
struct EngineCost {
  static constexpr std::array<const char*, 3> kClassNames = {"small", "medium", "large"};
  static constexpr size_t classOf(uint64_t bytes) { return bytes <= 64 << 10 ? 0 : bytes <= 256 << 10 ? 1 : 2; }

  std::array<SealCost, 3> classes;

  double microseconds(uint64_t bytes, unsigned ways) const { return classes[classOf(bytes)].microseconds(bytes, ways); }
};

// s bytes arrive after alpha + beta s.
struct LinkCost {
  double latency = 0;  // alpha
  double rate = 1;     // 1 / beta
};

// What a rank's own time goes to in a collective. docs/reference/algorithms.md has the model.
struct RankCost {
  double message = 2;         // to send one sealed message and receive one, however short
  double sealedRate = 3;      // sealing, sending, receiving and opening, counted one way
  double localLatency = 0.5;  // through shared memory
  double localMessage = 0.3;
  double copyRate = 8;  // into or out of shared memory
  double reduceRate = 8;
};

// times[peers][bytes]: how long it takes to exchange `bytes` each way with each of `peers` other nodes at once.
using ExchangeTimes = std::map<uint32_t, std::map<uint64_t, double>>;

// The allreduce that was fastest at one size on one layout. The last four fields are those of a Method.
struct BestAllreduce {
  uint32_t nodes = 1, ranks = 1;
  uint64_t bytes = 0;
  Algorithm algorithm = Algorithm::kRing;
  uint32_t leaders = 1;
  bool bruckShort = false;
  std::vector<uint32_t> bruckFactors;
};

struct Profile {
  static constexpr int kVersion = 1;

  // One core with VAES. The set-up includes a record's system calls.
  EngineCost host{{{{3, 12, 6}, {4, 12, 8}, {5, 12, 9}}}};
  // As `hushring tune` fitted them on an H200.
  EngineCost device{{{{13, 7.6, 0.2}, {18.3, 9, 6.5}, {20.5, 7.5, 6.5}}}};
  // If unset, the interface's speed is used.
  std::optional<LinkCost> link;
  // What one TCP socket carries when a thread at each end does nothing else.
  double socketRate = 4;

  RankCost rank;
  // The cores that a node's ranks have among them. If unset, a group takes those of rank 0's node, if they are known.
  std::optional<uint32_t> nodeCores;
  // Measured results, which take precedence over the model.
  ExchangeTimes exchanges;
  std::vector<BestAllreduce> bestAllreduces;

  // Entries that are left out keep their defaults. Throws, naming `source` and the entry, for anything wrong.
  static Profile parse(std::string_view json, std::string_view source);
  static Profile load(const std::string& path);
  std::string json() const;
};

}  // namespace hushring
