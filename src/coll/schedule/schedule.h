// Schedules: pure functions from a collective, a method and a layout to one rank's list of steps.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/settings.h"

namespace hushring {

// Which ranks share a node.
class Layout {
 public:
  // Ranks with equal labels share a node. Nodes are numbered in the order of their first ranks.
  explicit Layout(std::span<const uint32_t> labelOfRank);

  uint32_t ranks() const { return nodeOf_.size(); }
  uint32_t nodes() const { return members_.size(); }
  uint32_t nodeOf(uint32_t rank) const { return nodeOf_[rank]; }
  // Ascending.
  const std::vector<uint32_t>& members(uint32_t node) const { return members_[node]; }
  // In ranks.
  uint32_t smallestNode() const { return smallestNode_; }
  uint32_t largestNode() const { return largestNode_; }

 private:
  std::vector<uint32_t> nodeOf_;
  std::vector<std::vector<uint32_t>> members_;
  uint32_t smallestNode_, largestNode_;
};

enum class Collective : uint8_t { kAllreduce, kReduceScatter, kAllgather, kBroadcast, kBarrier };

// All counts and offsets are in elements.
//
//                   input          output         in place
//   allreduce       count          count          they are the same
//   reduce-scatter  sum of counts  counts[rank]   the output is the input's block `rank`
//   allgather       counts[rank]   sum of counts  the input is the output's block `rank`
//   broadcast       count (root)   count          they are the same
struct Problem {
  Collective collective = Collective::kBarrier;
  uint64_t count = 0;
  std::vector<uint64_t> counts;  // one for each rank
  uint32_t root = 0;
  bool ordered = false;  // the operation rounds, so every rank must combine in one order

  bool operator==(const Problem&) const = default;
};

// Collectives other than allreduce go between nodes by a ring under kRing and kMlRing, and else by Bruck's shift.
struct Method {
  Algorithm algorithm = Algorithm::kRing;  // never kAuto
  uint32_t leaders = 1;                    // on each node, for the ml- algorithms and kBruck
  bool bruckShort = false;
  std::vector<uint32_t> bruckFactors;  // the last one repeats as needed; none means twos
  // If any, an allreduce's leaders do not talk to each other. Each sends a share of its slice to every one of these
  // peers, which are numbered from the last rank on, and gets back the rail's total.
  uint32_t reducers = 0;

  bool operator==(const Method&) const = default;
};

inline bool isFlat(Algorithm algorithm) {
  return algorithm == Algorithm::kRd || algorithm == Algorithm::kRs || algorithm == Algorithm::kRing;
}

inline bool isMultiLeader(Algorithm algorithm) {
  using enum Algorithm;
  return algorithm == kMlRd || algorithm == kMlRs || algorithm == kMlRing || algorithm == kBruck;
}

inline uint32_t leadersOf(const Method& method) { return isMultiLeader(method.algorithm) ? method.leaders : 1; }

struct Place {
  enum class Space : uint8_t { kInput, kOutput, kScratch };

  Space space = Space::kInput;
  uint64_t offset = 0;
};

struct Step {
  enum class Kind : uint8_t {
    kSend,     // `left` to the peer
    kReceive,  // from the peer into `to`
    kReduce,   // to = left op right
    kCopy,     // to = left
  };

  Kind kind{};
  uint32_t round = 0;  // this rank's own count, which never falls
  uint32_t peer = 0;   // never this rank
  uint64_t count = 0;
  Place to, left, right;
};

// What the executor may rely on, and what the checker in the tests proves:
// - The result is that of doing the steps in order. Only the output and the scratch are written, and the same steps
//   are right whether or not this rank, or any other, works in place. The ranges of one step are equal or apart.
// - Messages from one rank to another pair up in order, with equal counts.
// - A round is transfers that need nothing of each other, then local steps. It does not deadlock if a rank begins a
//   round's transfers all at once after its last round, even if a send ends only when its receive has begun.
// - No rank can finish before every rank has begun, even with a count of 0, for which messages are empty. That is how
//   ranks that disagree are all found out.
struct Schedule {
  std::vector<Step> steps;
  uint64_t scratch = 0;
};

// Throws unless the three fit together. makeSchedule calls it.
void validate(const Problem& problem, const Method& method, const Layout& layout);

Schedule makeSchedule(const Problem& problem, const Method& method, const Layout& layout, uint32_t rank);

}  // namespace hushring
