#include "harness/native/schedule_checker.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>

#include "base/text.h"

namespace hushring::testing {
namespace {

using Kind = Step::Kind;
using Space = Place::Space;

uint64_t mix(uint64_t x) {
  x = (x ^ x >> 31) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 29) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

// Two hashes of an expression. `terms` tells which inputs it holds, and how often. `tree` also tells how they were
// bracketed, but not which operand was on the left. It is zero in memory that nothing has written.
struct Symbol {
  uint64_t terms = 0, tree = 0;

  static Symbol input(uint32_t rank, uint64_t index) {
    const uint64_t hash = mix(mix(rank + 1) + index);
    return {hash, hash | 1};
  }
  Symbol operator+(Symbol other) const { return {terms + other.terms, mix(tree + other.tree) | 1}; }
};

struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

bool isTransfer(const Step& step) { return step.kind == Kind::kSend || step.kind == Kind::kReceive; }

class Simulation {
 public:
  Simulation(const Problem& problem, const std::vector<Schedule>& schedules, bool inPlace)
      : problem_(problem), inPlace_(inPlace), ranks_(schedules.size()), offsets_(problem.counts.size() + 1) {
    std::partial_sum(problem.counts.begin(), problem.counts.end(), offsets_.begin() + 1);
    total_ = problem.counts.empty() ? problem.count : offsets_.back();
    for (uint32_t id = 0; id < ranks_.size(); ++id) prepare(id, schedules[id]);
  }

  void run() {
    for (Rank& rank : ranks_) ready_.push_back(&rank);
    while (!ready_.empty()) {
      Rank& rank = *ready_.back();
      ready_.pop_back();
      endRound(rank);
      beginRound(rank);
    }
    for (const Rank& rank : ranks_) {
      if (!rank.waiting.empty()) fail(rank, "deadlocks in round ", rank.waiting[0]->round);
    }
    for (const Rank& rank : ranks_) {
      uint64_t heard = 0;
      for (const uint64_t word : rank.heard) heard += std::popcount(word);
      if (heard != ranks_.size()) fail(rank, "can finish before all have begun");
    }
    checkResults();
  }

 private:
  struct Buffer {
    uint64_t first = 0, count = 0;  // which elements of the whole it stands for
    Symbol* data = nullptr;
  };

  struct Rank {
    uint32_t id = 0;
    std::span<const Step> steps;  // those to come
    std::span<const Step> localSteps;
    std::vector<const Step*> waiting;
    std::vector<Symbol> memory;
    Buffer input, output, scratch;
    std::vector<uint64_t> heard, hearing;  // who is known to have begun: before this round, and after it
  };

  struct Range {
    Symbol *begin, *end;

    bool overlaps(Range other) const { return std::max(begin, other.begin) < std::min(end, other.end); }
  };

  template <class... Parts>
  [[noreturn]] void fail(const Rank& rank, const Parts&... parts) const {
    throw Fault{concat("rank ", rank.id, inPlace_ ? ", in place, " : " ", parts...)};
  }

  void prepare(uint32_t id, const Schedule& schedule) {
    Rank& rank = ranks_[id];
    rank.id = id;
    rank.steps = schedule.steps;
    rank.input = rank.output = {0, total_};
    if (problem_.collective == Collective::kReduceScatter) rank.output = {offsets_[id], problem_.counts[id]};
    if (problem_.collective == Collective::kAllgather) rank.input = {offsets_[id], problem_.counts[id]};
    if (problem_.collective == Collective::kBroadcast && id != problem_.root) rank.input = {};

    rank.memory.resize(schedule.scratch + (inPlace_ ? total_ : rank.input.count + rank.output.count));
    rank.scratch = {0, schedule.scratch, rank.memory.data()};
    Symbol* const buffers = rank.memory.data() + schedule.scratch;
    rank.input.data = buffers + (inPlace_ ? rank.input.first : 0);
    rank.output.data = buffers + (inPlace_ ? rank.output.first : rank.input.count);
    for (uint64_t i = 0; i < rank.input.count; ++i) rank.input.data[i] = Symbol::input(id, rank.input.first + i);

    rank.hearing.resize((ranks_.size() + 63) / 64);
    rank.hearing[id / 64] = uint64_t{1} << id % 64;
  }

  Range rangeOf(const Rank& rank, Place place, uint64_t count) const {
    const Buffer& buffer = place.space == Space::kInput    ? rank.input
                           : place.space == Space::kOutput ? rank.output
                                                           : rank.scratch;
    if (place.offset > buffer.count || count > buffer.count - place.offset) fail(rank, "runs out of bounds");
    return {buffer.data + place.offset, buffer.data + place.offset + count};
  }

  Range target(const Rank& rank, const Step& step) const {
    if (step.to.space == Space::kInput) fail(rank, "writes its input");
    return rangeOf(rank, step.to, step.count);
  }

  Range source(const Rank& rank, Place place, uint64_t count) const {
    const Range range = rangeOf(rank, place, count);
    if (std::any_of(range.begin, range.end, [](Symbol s) { return s.tree == 0; })) fail(rank, "reads unwritten memory");
    return range;
  }

  void beginRound(Rank& rank) {
    if (rank.steps.empty()) return;
    const uint32_t round = rank.steps[0].round;
    const auto end = std::ranges::find_if(rank.steps, [&](const Step& step) { return step.round != round; });
    if (end != rank.steps.end() && end->round < round) fail(rank, "counts rounds backwards");
    const std::span transfers(rank.steps.begin(), std::find_if_not(rank.steps.begin(), end, isTransfer));
    rank.localSteps = {rank.steps.begin() + transfers.size(), end};
    rank.steps = {end, rank.steps.end()};

    checkIndependent(rank, transfers);
    for (const Step& step : transfers) post(rank, step);
    if (rank.waiting.empty()) ready_.push_back(&rank);
  }

  void checkIndependent(const Rank& rank, std::span<const Step> transfers) {
    touched_.clear();
    for (const Step& step : transfers) {
      const bool writes = step.kind == Kind::kReceive;
      const Range range = writes ? target(rank, step) : source(rank, step.left, step.count);
      if (step.count != 0) touched_.emplace_back(range, writes);
    }
    std::ranges::sort(touched_, {}, [](const auto& touch) { return touch.first.begin; });
    const Symbol *touchedUpTo = rank.memory.data(), *writtenUpTo = touchedUpTo;
    for (const auto& [range, writes] : touched_) {
      if (range.begin < (writes ? touchedUpTo : writtenUpTo)) fail(rank, "has transfers that depend on each other");
      touchedUpTo = std::max<const Symbol*>(touchedUpTo, range.end);
      if (writes) writtenUpTo = range.end;
    }
  }

  // Nothing is buffered: a transfer waits until its counterpart has begun.
  void post(Rank& rank, const Step& step) {
    if (step.peer == rank.id || step.peer >= ranks_.size()) fail(rank, "names peer ", step.peer);
    Rank& peer = ranks_[step.peer];
    const auto match = std::ranges::find_if(
        peer.waiting, [&](const Step* other) { return other->peer == rank.id && other->kind != step.kind; });
    if (match == peer.waiting.end()) return rank.waiting.push_back(&step);

    step.kind == Kind::kSend ? deliver(rank, step, peer, **match) : deliver(peer, **match, rank, step);
    peer.waiting.erase(match);
    if (peer.waiting.empty()) ready_.push_back(&peer);
  }

  void deliver(const Rank& sender, const Step& send, Rank& receiver, const Step& receive) const {
    if (send.count != receive.count) fail(receiver, "expects ", receive.count, " elements but gets ", send.count);
    std::copy_n(rangeOf(sender, send.left, send.count).begin, send.count, target(receiver, receive).begin);
    for (size_t i = 0; i < sender.heard.size(); ++i) receiver.hearing[i] |= sender.heard[i];
  }

  void endRound(Rank& rank) const {
    rank.heard = rank.hearing;
    for (const Step& step : rank.localSteps) {
      if (isTransfer(step)) fail(rank, "has a transfer after a local step of its round");
      const bool reduces = step.kind == Kind::kReduce;
      const Range to = target(rank, step), left = source(rank, step.left, step.count);
      const Range right = reduces ? source(rank, step.right, step.count) : left;
      for (const auto& [a, b] : {std::pair(to, left), std::pair(to, right), std::pair(left, right)}) {
        if (a.begin != b.begin && a.overlaps(b)) fail(rank, "has a step whose ranges partly overlap");
      }
      for (uint64_t i = 0; i < step.count; ++i) to.begin[i] = reduces ? left.begin[i] + right.begin[i] : left.begin[i];
    }
  }

  void checkResults() const {
    std::vector<Symbol> expected(total_);
    for (const Rank& rank : ranks_) {
      for (uint64_t i = rank.input.first; i < rank.input.first + rank.input.count; ++i) {
        expected[i].terms += Symbol::input(rank.id, i).terms;
      }
    }
    for (const Rank& rank : ranks_) {
      for (uint64_t i = 0; i < rank.output.count; ++i) {
        const Symbol got = rank.output.data[i];
        Symbol& wanted = expected[rank.output.first + i];
        if (got.terms != wanted.terms) fail(rank, "does not count each input once in element ", i);
        if (wanted.tree == 0) wanted.tree = got.tree;
        if (problem_.ordered && got.tree != wanted.tree) fail(rank, "adds element ", i, " in an order of its own");
      }
    }
  }

  const Problem& problem_;
  bool inPlace_;
  std::vector<Rank> ranks_;
  std::vector<uint64_t> offsets_;
  uint64_t total_ = 0;
  std::vector<Rank*> ready_;
  std::vector<std::pair<Range, bool>> touched_;
};

}  // namespace

std::vector<Schedule> schedulesOf(const Problem& problem, const Method& method, const Layout& layout) {
  std::vector<Schedule> schedules(layout.ranks());
  for (uint32_t rank = 0; rank < layout.ranks(); ++rank) schedules[rank] = makeSchedule(problem, method, layout, rank);
  return schedules;
}

// Ranks share no memory, so a mixture of ranks in place and not can show nothing that these two runs do not.
std::string faultIn(const Problem& problem, const std::vector<Schedule>& schedules) {
  try {
    for (const bool inPlace : {false, true}) Simulation(problem, schedules, inPlace).run();
  } catch (const Fault& fault) {
    return fault.what();
  }
  return "";
}

Layout makeLayout(uint32_t nodes, uint32_t least, Shape shape, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<uint32_t> labels;
  for (uint32_t node = 0; node < nodes; ++node) {
    labels.insert(labels.end(), least + (shape == Shape::kEven ? 0 : random() % 3), ~node);
  }
  if (shape == Shape::kShuffled) std::ranges::shuffle(labels, random);
  return Layout(labels);
}

std::string describe(const Problem& problem, const Method& method, const Layout& layout) {
  std::string text =
      concat("collective ", int(problem.collective), " of ", problem.count, problem.ordered ? " floats" : "", " on ",
             layout.ranks(), " ranks in ", layout.nodes(), " nodes by ", nameOf(method.algorithm),
             method.bruckShort ? " (short)" : "", " with ", method.leaders, " leaders and factors");
  for (const uint32_t factor : method.bruckFactors) text += concat(" ", factor);
  return text;
}

}  // namespace hushring::testing
