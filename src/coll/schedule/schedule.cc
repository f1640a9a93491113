// Every node-aware collective has three phases: to the node's leaders, along the rails, and back from the leaders.
// Rail j is the team of every node's leader j.
#include "coll/schedule/schedule.h"

#include <numeric>
#include <unordered_map>

#include "base/error.h"
#include "coll/schedule/patterns.h"

namespace hushring {
namespace {

using namespace scheduling;

class Composer {
 public:
  Composer(const Problem& problem, const Method& method, const Layout& layout, uint32_t rank)
      : problem_(problem), method_(method), layout_(layout), rank_(rank), leaders_(leadersOf(method)) {
    const uint32_t node = layout.nodeOf(rank);
    if (problem.collective == Collective::kBroadcast) {
      const auto& members = layout.members(rootNode_ = layout.nodeOf(problem.root));
      rootIndex_ = std::ranges::find(members, problem.root) - members.begin();
    }
    for (uint32_t i = 0; i < layout.members(node).size(); ++i) node_.ranks.push_back(member(node, i));
    node_.self = std::ranges::find(node_.ranks, rank) - node_.ranks.begin();
    rail_.self = node;
    for (uint32_t n = 0; leads() && n < layout.nodes(); ++n) rail_.ranks.push_back(member(n, node_.self));
    offsets_.resize(problem.counts.size() + 1);
    std::partial_sum(problem.counts.begin(), problem.counts.end(), offsets_.begin() + 1);
  }

  Schedule compose() && {
    const Collective collective = problem_.collective;
    if (collective == Collective::kReduceScatter) {
      reduceScatter();
    } else if (collective == Collective::kAllgather) {
      allgather();
    } else if (collective == Collective::kAllreduce && problem_.count != 0) {
      allreduce();
    } else {
      broadcast(collective == Collective::kBroadcast ? problem_.count : 0);
    }
    return std::move(recorder_).finish();
  }

 private:
  // The first members lead. A broadcast's root counts as the first of its node.
  uint32_t member(uint32_t node, uint32_t index) const {
    const auto& members = layout_.members(node);
    return members[node == rootNode_ ? (index + rootIndex_) % members.size() : index];
  }
  bool leads() const { return node_.self < leaders_; }
  bool usesRing() const { return method_.algorithm == Algorithm::kRing || method_.algorithm == Algorithm::kMlRing; }
  Extent blockOf(uint32_t rank) const { return {offsets_[rank], problem_.counts[rank]}; }
  std::vector<Stride> localStrides(uint64_t count) const { return stridesWithinNode(node_.size(), leaders_, count); }

  // Calls visit(rank) for each member of this node that this rank leads.
  template <class Visit>
  void forEachFollower(Visit visit) const {
    for (uint32_t i = node_.self + leaders_; leads() && i < node_.size(); i += leaders_) visit(node_.ranks[i]);
  }
  uint32_t myLeader() const { return node_.ranks[node_.self % leaders_]; }

  void addBlocksOf(uint32_t node, uint32_t leader, Blocks& blocks) const {
    for (uint32_t i = leader; i < layout_.members(node).size(); i += leaders_) blocks.add(blockOf(member(node, i)));
  }
  // For each member of this rail, the blocks of the ranks that it leads.
  Blocks railBlocks() const {
    Blocks blocks;
    for (uint32_t node = 0; node < layout_.nodes(); ++node) {
      addBlocksOf(node, node_.self, blocks);
      blocks.endBlock();
    }
    return blocks;
  }
  // For each leader of this node, all that its rail carries.
  Blocks nodeBlocks() const {
    Blocks blocks;
    for (uint32_t i = 0; i < node_.size(); ++i) {
      for (uint32_t node = 0; i < leaders_ && node < layout_.nodes(); ++node) addBlocksOf(node, i, blocks);
      blocks.endBlock();
    }
    return blocks;
  }

  void reduceScatterOn(Operand& operand, const Team& team, const Blocks& blocks) const {
    if (usesRing()) return ringReduceScatter(operand, team, blocks);
    shiftReduceScatter(operand, team, blocks, stridesOf(team.size(), method_.bruckFactors));
  }

  void allgatherOn(Operand& operand, const Team& team, const Blocks& blocks) const {
    if (usesRing()) return ringAllgather(operand, team, blocks);
    shiftAllgather(operand, team, blocks, stridesOf(team.size(), method_.bruckFactors));
  }

  void allreduceByReducers(Operand& operand, Extent extent) const {
    const Blocks shares = Blocks::even(extent, method_.reducers);
    for (uint32_t i = 0; i < method_.reducers; ++i) operand.send(layout_.ranks() + i, shares.run(i));
    operand.endRound();
    for (uint32_t i = 0; i < method_.reducers; ++i) operand.receive(layout_.ranks() + i, shares.run(i));
    operand.endRound();
  }

  void allreduceOn(Operand& operand, const Team& team, Extent extent) const {
    using enum Algorithm;
    const Algorithm algorithm = method_.algorithm;
    if (method_.reducers > 0) {
      allreduceByReducers(operand, extent);
    } else if (algorithm == kRd || algorithm == kSlRd || algorithm == kMlRd) {
      recursiveDoubling(operand, team, extent);
    } else if (algorithm == kRs || algorithm == kSlRs || algorithm == kMlRs) {
      halvingAndDoubling(operand, team, extent);
    } else if (algorithm == kSlA) {
      sumOfRows(operand, team, extent, stridesOf(team.size(), {}));
    } else if (algorithm == kBruck && method_.bruckShort) {
      shortBruck(operand, team, extent, method_.bruckFactors, problem_.ordered);
    } else {
      const Blocks blocks = Blocks::even(extent, team.size());
      reduceScatterOn(operand, team, blocks);
      allgatherOn(operand, team, blocks);
    }
  }

  // Node by node, so that neighbours share a node wherever the ranks were placed.
  Team everyone() const {
    Team team;
    for (uint32_t node = 0; node < layout_.nodes(); ++node) {
      if (node == rail_.self) team.self = team.size() + node_.self;
      team.ranks.insert(team.ranks.end(), layout_.members(node).begin(), layout_.members(node).end());
    }
    return team;
  }

  // Each element of the result depends on every rank, so no empty message is needed.
  void allreduce() {
    const Extent whole{0, problem_.count};
    Operand operand(recorder_, whole, whole);
    if (isFlat(method_.algorithm)) {
      allreduceOn(operand, everyone(), whole);
    } else {
      Blocks slices = Blocks::even(whole, leaders_);
      for (uint32_t i = leaders_; i < node_.size(); ++i) slices.endBlock();
      shiftReduceScatter(operand, node_, slices, localStrides(whole.count));
      for (const Extent slice : slices.run(node_.self)) allreduceOn(operand, rail_, slice);
      shiftAllgather(operand, node_, slices, localStrides(whole.count));
    }
    operand.finish();
  }

  void reduceScatter() {
    Operand operand(recorder_, {0, offsets_.back()}, blockOf(rank_));
    shiftReduceScatter(operand, node_, nodeBlocks(), localStrides(offsets_.back()));
    if (leads()) reduceScatterOn(operand, rail_, railBlocks());
    forEachFollower([&](uint32_t follower) { operand.handOver(follower, {blockOf(follower)}); });
    if (!leads()) operand.receive(myLeader(), {blockOf(rank_)});
    operand.finish();
  }

  void allgather() {
    Operand operand(recorder_, blockOf(rank_), {0, offsets_.back()});
    if (!leads()) operand.send(myLeader(), {blockOf(rank_)});
    forEachFollower([&](uint32_t follower) { operand.receive(follower, {blockOf(follower)}); });
    operand.endRound();
    if (leads()) allgatherOn(operand, rail_, railBlocks());
    shiftAllgather(operand, node_, nodeBlocks(), localStrides(offsets_.back()));
    operand.finish();
  }

  // An all-gather in which all blocks but the root's are empty: the shift becomes a tree, and the ring a chain. With
  // nothing from the root either, it is a barrier.
  void broadcast(uint64_t count) {
    const Extent whole{0, count};
    const bool isRoot = count != 0 && rank_ == problem_.root, nearRoot = count != 0 && rail_.self == rootNode_;
    Operand operand(recorder_, isRoot ? whole : Extent(), whole);

    if (!leads()) operand.send(myLeader(), {Extent()});
    for (uint32_t i = 1; isRoot && i < leaders_; ++i) operand.send(node_.ranks[i], {whole.part(i, leaders_)});
    if (nearRoot && leads() && !isRoot) operand.receive(problem_.root, {whole.part(node_.self, leaders_)});
    forEachFollower([&](uint32_t follower) { operand.receive(follower, {Extent()}); });
    operand.endRound();

    if (leads()) {
      Blocks blocks;
      for (uint32_t node = 0; node < layout_.nodes(); ++node) {
        blocks.add(node == rootNode_ ? whole.part(node_.self, leaders_) : Extent());
        blocks.endBlock();
      }
      allgatherOn(operand, rail_, blocks);
    }

    // Straight from each leader, because the root, which needs nothing, could not pass anything on.
    const auto share = [&](uint32_t leader, uint32_t to) {
      return Extents{nearRoot && to == 0 ? Extent() : whole.part(leader, leaders_)};
    };
    for (uint32_t j = 1; leads() && j < node_.size(); ++j) {
      operand.send(node_.ranks[node_.ahead(j)], share(node_.self, node_.ahead(j)));
    }
    for (uint32_t i = 0; i < leaders_; ++i) {
      if (i != node_.self) operand.receive(node_.ranks[i], share(i, node_.self));
    }
    if (isRoot) recorder_.copy({Place::Space::kOutput, 0}, {Place::Space::kInput, 0}, count);
  }

  const Problem& problem_;
  const Method& method_;
  const Layout& layout_;
  const uint32_t rank_, leaders_;
  uint32_t rootNode_ = 0, rootIndex_ = 0;
  Team node_, rail_;
  std::vector<uint64_t> offsets_;  // of each rank's block, then the total
  Recorder recorder_;
};

}  // namespace

Layout::Layout(std::span<const uint32_t> labelOfRank) {
  if (labelOfRank.empty()) throw Error(Error::kUsage, "a group needs at least one rank");
  std::unordered_map<uint32_t, uint32_t> nodeOfLabel;
  for (const uint32_t label : labelOfRank) {
    const auto [entry, isNew] = nodeOfLabel.try_emplace(label, members_.size());
    if (isNew) members_.emplace_back();
    members_[entry->second].push_back(nodeOf_.size());
    nodeOf_.push_back(entry->second);
  }
  const auto [smallest, largest] = std::ranges::minmax_element(members_, {}, &std::vector<uint32_t>::size);
  smallestNode_ = smallest->size();
  largestNode_ = largest->size();
}

void validate(const Problem& problem, const Method& method, const Layout& layout) {
  const bool hasBlocks =
      problem.collective == Collective::kReduceScatter || problem.collective == Collective::kAllgather;
  if (hasBlocks && problem.counts.size() != layout.ranks()) {
    throw Error(Error::kUsage, "there are ", problem.counts.size(), " counts for ", layout.ranks(), " ranks");
  }
  // A schedule's scratch is at most a few vectors for each rank, and its size must not wrap.
  const uint64_t limit = UINT64_MAX / 8 / layout.ranks();
  uint64_t total = hasBlocks ? 0 : problem.count;
  for (size_t i = 0; hasBlocks && i < problem.counts.size() && total <= limit; ++i) {
    total += std::min(problem.counts[i], limit + 1);
  }
  if (total > limit)
    throw Error(Error::kUsage, "a collective of ", layout.ranks(), " ranks takes ", limit, " elements at most");
  if (problem.collective == Collective::kBroadcast && problem.root >= layout.ranks()) {
    throw Error(Error::kUsage, "the root is ", problem.root, ", but there are ", layout.ranks(), " ranks");
  }
  if (method.algorithm == Algorithm::kAuto) throw Error(Error::kUsage, "a method needs an algorithm other than auto");
  if (leadersOf(method) == 0 || leadersOf(method) > layout.smallestNode()) {
    throw Error(Error::kUsage, "a node can have 1 to ", layout.smallestNode(), " leaders here, not ", method.leaders);
  }
  for (const uint32_t factor : method.bruckFactors) {
    if (factor < 2) throw Error(Error::kUsage, "a Bruck factor must be at least 2, not ", factor);
  }
}

Schedule makeSchedule(const Problem& problem, const Method& method, const Layout& layout, uint32_t rank) {
  validate(problem, method, layout);
  if (rank >= layout.ranks()) throw Error(Error::kUsage, "there is no rank ", rank, " among ", layout.ranks());
  return Composer(problem, method, layout, rank).compose();
}

}  // namespace hushring
