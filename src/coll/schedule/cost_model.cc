#include "coll/schedule/cost_model.h"

#include <bit>

namespace hushring::scheduling {
namespace {

// The grain at which sealing, the wire and opening overlap, and that at which a rank passes on what it receives.
constexpr double kChunkBytes = 64 << 10, kPieceBytes = 256 << 10;

double microseconds(double bytes, double gigabytesPerSecond) { return bytes / (1e3 * gigabytesPerSecond); }

// Linear between a table's keys, level below the first, and proportional beyond the last.
template <class Table, class Value>
double interpolate(const Table& table, double at, Value value) {
  const auto& [lastKey, last] = *table.rbegin();
  if (at >= lastKey) return value(last) * at / lastKey;
  const auto above = table.upper_bound(static_cast<typename Table::key_type>(at));
  if (above == table.begin()) return value(above->second);
  const auto below = std::prev(above);
  const double low = value(below->second);
  return low + (value(above->second) - low) * (at - below->first) / (above->first - below->first);
}

double measuredExchange(const ExchangeTimes& table, double peers, double bytesEach) {
  return interpolate(
      table, peers, [&](const auto& times) { return interpolate(times, bytesEach, [](double time) { return time; }); });
}

}  // namespace

CostModel::CostModel(const Problem& problem, size_t elementBytes, const Layout& layout, const Profile& profile,
                     const LinkCost& link)
    : layout_(layout), profile_(profile), link_(link), collective_(problem.collective), ordered_(problem.ordered) {
  using enum Collective;
  uint64_t largestBlock = 0;
  if (collective_ == kReduceScatter || collective_ == kAllgather) {
    for (const uint64_t count : problem.counts) {
      count_ += count;
      largestBlock = std::max(largestBlock, count);
    }
  } else if (collective_ == kBarrier || problem.count == 0) {
    collective_ = kBroadcast;
  } else {
    count_ = problem.count;
  }
  bytes_ = static_cast<double>(count_) * elementBytes;
  largestBlockBytes_ = static_cast<double>(largestBlock) * elementBytes;
}

double CostModel::predict(const Method& method) const {
  if (collective_ != Collective::kAllreduce || !isFlat(method.algorithm)) {
    return withinNode(leadersOf(method)) + betweenNodes(method);
  }
  if (method.algorithm == Algorithm::kRing) return flatRing();
  const uint32_t ranks = layout_.ranks(), largest = layout_.largestNode();
  const bool aligned = layout_.nodes() == 1 || (layout_.smallestNode() == largest && std::has_single_bit(ranks));
  return butterfly(method.algorithm == Algorithm::kRs, ranks, aligned ? largest : 1, bytes_, largest);
}

double CostModel::time(const Round& round) const {
  const RankCost& rank = profile_.rank;
  const double reducing = microseconds(round.reduced, rank.reduceRate);
  // Ranks that work at the same time take turns on the node's cores. That decides only for a short vector, where
  // each further leader adds a message. A long one is the same work however it is shared.
  const double busy = round.sharers == 0 ? layout_.largestNode() : round.sharers;
  const double turns = profile_.nodeCores && bytes_ <= kChunkBytes ? std::max(busy / *profile_.nodeCores, 1.0) : 1;
  if (round.sharers == 0) {
    const double copying = microseconds(2 * round.bytes, rank.copyRate);
    return rank.localLatency + turns * (round.messages * rank.localMessage + copying + reducing);
  }
  const double wire = microseconds(round.bytes * round.sharers, link_.rate);
  if (!profile_.exchanges.empty()) {
    const double alone = measuredExchange(profile_.exchanges, round.messages, round.bytes / round.messages);
    return std::max(alone, wire) + reducing;
  }
  const double work = turns * (microseconds(round.bytes, rank.sealedRate) + reducing);
  const double exposed = std::min(work, wire) * kChunkBytes / std::max(round.bytes, kChunkBytes);
  return link_.latency + turns * round.messages * rank.message + std::max(work, wire) + exposed;
}

double CostModel::bothHalves(Round round) const {
  const double gathering = collective_ == Collective::kReduceScatter ? 0 : time(round);
  round.reduced = round.bytes;
  const bool reduces = collective_ == Collective::kAllreduce || collective_ == Collective::kReduceScatter;
  return gathering + (reduces ? time(round) : 0);
}

double CostModel::blocksBytes(uint32_t blocks, uint32_t leaders) const {
  if (collective_ == Collective::kBroadcast) return bytes_ / leaders;
  return std::max(bytes_ / leaders * blocks / layout_.nodes(), largestBlockBytes_);
}

double CostModel::shiftStep(Stride stride, uint32_t leaders) const {
  const double lastRun = blocksBytes(stride.width(stride.peers, layout_.nodes()), leaders);
  const double bytes = (stride.peers - 1) * blocksBytes(stride.distance, leaders) + lastRun;
  return bothHalves({double(stride.peers), bytes, 0, leaders});
}

double CostModel::withinNode(uint32_t leaders) const {
  const uint32_t members = layout_.largestNode();
  if (members == 1) return 0;
  const double slice = bytes_ / leaders;
  // A leader trades both ways with other leaders, and one way with the rest.
  const double ways = 0.5 + 0.5 * (leaders - 1) / (members - 1);

  // Followers and their leaders trade single blocks, or for a broadcast, empty messages.
  const uint32_t followers = collective_ == Collective::kAllreduce ? 0 : (members - 1) / leaders;
  double total = followers ? time({followers / 2.0, followers * largestBlockBytes_ / 2}) : 0;
  if (collective_ == Collective::kBroadcast) {
    if (leaders > 1 && count_ != 0) total += time({(leaders - 1) / 2.0, (bytes_ - slice) / 2});
    return total + time({(members - 1) * ways, (members - 1) * slice * ways});
  }
  for (const Stride stride : stridesWithinNode(members, leaders, count_)) {
    const double bytes = stride.peers * std::min(stride.distance, leaders) * slice;
    if (collective_ != Collective::kAllgather) total += time({stride.peers * ways, bytes * ways, bytes});
    if (collective_ != Collective::kReduceScatter) total += time({stride.peers * ways, bytes * ways});
  }
  return total;
}

double CostModel::ringOfNodes(uint32_t leaders) const {
  const double block = blocksBytes(1, leaders), turns = layout_.nodes() - 1;
  if (collective_ != Collective::kBroadcast || turns == 0) return turns * bothHalves({1, block, 0, leaders});
  return time({1, block, 0, leaders}) + (turns - 1) * time({1, std::min(block, kPieceBytes), 0, leaders});
}

double CostModel::flatRing() const {
  const double block = bytes_ / layout_.ranks();
  const double local = layout_.largestNode() > 1 ? bothHalves({1, block}) : 0;
  const double remote = layout_.nodes() > 1 ? bothHalves({1, block, 0, 1}) : 0;
  return (layout_.ranks() - 1) * std::max(local, remote);
}

// Partners closer than `nearby` share a node.
double CostModel::butterfly(bool halving, uint32_t members, uint32_t nearby, double bytes, uint32_t sharers) const {
  const auto sharersAt = [&](uint32_t distance) { return distance < nearby ? 0 : sharers; };
  double total = std::has_single_bit(members) ? 0 : bothHalves({1, bytes, 0, sharersAt(1)});
  for (uint32_t distance = 1; distance < std::bit_floor(members); distance *= 2) {
    total +=
        halving ? bothHalves({1, bytes /= 2, 0, sharersAt(distance)}) : time({1, bytes, bytes, sharersAt(distance)});
  }
  return total;
}

double CostModel::shortShift(const Digit& digit, bool rows, uint32_t leaders) const {
  const double slice = bytes_ / leaders;
  double total = 0;
  for (const Stride& stride : digit.strides) {
    const bool last = &stride == &digit.strides.back();
    const bool sendsRest =
        !rows && !last && digit.radix % stride.distance != 0 && digit.radix / stride.distance % (stride.peers + 1) != 0;
    const double messages = stride.peers + sendsRest;
    const double vectors =
        rows ? (stride.peers - 1) * stride.distance + stride.width(stride.peers, digit.radix) : messages;
    total += time({messages, vectors * slice, vectors * slice, leaders});
  }
  return total;
}

double CostModel::betweenNodes(const Method& method) const {
  using enum Algorithm;
  const Algorithm algorithm = method.algorithm;
  const uint32_t nodes = layout_.nodes(), leaders = leadersOf(method);
  const bool allreduce = collective_ == Collective::kAllreduce;
  double total = 0;
  if (algorithm == kRing || algorithm == kMlRing) {
    total = ringOfNodes(leaders);
  } else if (!allreduce || (algorithm == kBruck && !method.bruckShort)) {
    for (const Stride stride : stridesOf(nodes, method.bruckFactors)) total += shiftStep(stride, leaders);
  } else if (algorithm == kBruck) {
    for (const Digit& digit : digitsOf(nodes, method.bruckFactors)) total += shortShift(digit, ordered_, leaders);
  } else if (algorithm == kSlA) {
    total = shortShift({nodes, stridesOf(nodes, {})}, true, 1);
  } else {
    total = butterfly(algorithm == kSlRs || algorithm == kMlRs, nodes, 1, bytes_ / leaders, leaders);
  }
  return total;
}

}  // namespace hushring::scheduling
