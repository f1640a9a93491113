#include "coll/plan/plan.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

#include "base/bytes.h"
#include "coll/schedule/blocks.h"

namespace hushring {
namespace {

using Action = Plan::Action;
using Space = Place::Space;

// Who last wrote each range of memory, and who has read it since. The input, output and scratch lie far apart in one
// address space, except that in place the input and the output overlap.
class Hazards {
 public:
  Hazards(const Problem& problem, uint64_t elementBytes, bool inPlace, uint32_t rank) {
    if (!inPlace) return;
    const uint64_t ownBlock = blockOffset(problem, rank) * elementBytes;
    bases_[static_cast<size_t>(Space::kInput)] = problem.collective == Collective::kAllgather ? ownBlock : 0;
    bases_[static_cast<size_t>(Space::kOutput)] = problem.collective == Collective::kReduceScatter ? ownBlock : 0;
  }

  uint64_t address(Place place) const { return bases_[static_cast<size_t>(place.space)] + place.offset; }

  void touch(Action& action, uint32_t index, Place place, bool writes) {
    const Use use{index, address(place)};
    const auto last = split(use.address + action.bytes);
    for (auto range = split(use.address); range != last; ++range) {
      History& history = range->second;
      const uint64_t begin = range->first - use.address, end = std::next(range)->first - use.address;
      const auto need = [&](const Use& earlier) {
        if (earlier.step == index) return;
        action.needs.push_back({earlier.step, static_cast<int64_t>(use.address - earlier.address), begin, end});
      };
      if (history.writer) need(*history.writer);
      if (writes) {
        std::ranges::for_each(history.readers, need);
        history = {use, {}};
      } else {
        history.readers.push_back(use);
      }
    }
  }

 private:
  struct Use {
    uint32_t step;
    uint64_t address;  // where the step's range begins
  };
  struct History {
    std::optional<Use> writer;
    std::vector<Use> readers;
  };
  using Ranges = std::map<uint64_t, History>;  // by start address; a range ends where the next begins

  Ranges::iterator split(uint64_t address) {
    const auto holder = std::prev(ranges_.upper_bound(address));
    return ranges_.try_emplace(address, holder->second).first;
  }

  std::array<uint64_t, 3> bases_ = {0, uint64_t{1} << 60, uint64_t{2} << 60};
  Ranges ranges_ = {{0, {}}};
};

ReduceOp combinationOf(const Call& call) {
  if (call.averagesFloats()) return wideSumOf(call.type);
  if (!call.skipsNan || !isFloat(call.type)) return call.op;
  return call.op == ReduceOp::kMax ? ReduceOp::kMaxNumber : call.op == ReduceOp::kMin ? ReduceOp::kMinNumber : call.op;
}

Action actionFor(const Step& step, const Call& call) {
  const uint64_t elementBytes = sizeOf(call.carrier());
  const auto inBytes = [&](Place place) { return Place{place.space, place.offset * elementBytes}; };
  return {.kind = step.kind == Step::Kind::kSend      ? Action::Kind::kSend
                  : step.kind == Step::Kind::kReceive ? Action::Kind::kReceive
                                                      : Action::Kind::kCompute,
          .arithmetic = step.kind == Step::Kind::kReduce ? Arithmetic::Kind::kCombine : Arithmetic::Kind::kCopy,
          .type = call.carrier(),
          .op = combinationOf(call),
          .round = step.round,
          .peer = step.peer,
          .bytes = step.count * elementBytes,
          .to = inBytes(step.to),
          .left = inBytes(step.left),
          .right = inBytes(step.right)};
}

// An average of floats runs in place on a widened copy of the input. This moves a schedule there, and returns where the
// copy and its sum lie, in elements.
std::pair<Place, Place> moveToWidenedCopy(Schedule& schedule, const Call& call, uint32_t rank) {
  Place copy{Space::kOutput};
  if (call.problem.collective != Collective::kAllreduce || call.carrier() != call.type) {
    copy = {Space::kScratch, std::exchange(schedule.scratch, schedule.scratch + call.totalCount())};
  }
  const Place sum{copy.space, copy.offset + blockOffset(call.problem, rank)};
  for (Step& step : schedule.steps) {
    for (Place* place : {&step.to, &step.left, &step.right}) {
      const Place base = place->space == Space::kInput ? copy : sum;
      if (place->space != Space::kScratch) *place = {base.space, base.offset + place->offset};
    }
  }
  return {copy, sum};
}

// The planner slices an allreduce. A reduce-scatter is sliced here, so that its widened copy stays small.
uint64_t slicesOfAverage(const Call& call) {
  constexpr uint64_t kLeastSliceBytes = 16 << 20;
  if (call.problem.counts.empty()) return 1;
  const uint64_t sliceBytes = std::max(kLeastSliceBytes, call.problem.counts.size() * Plan::kPieceBytes);
  return std::max<uint64_t>(divideRoundingUp(call.totalCount() * sizeOf(call.carrier()), sliceBytes), 1);
}

// A slice is the same share of every block. Returns the scratch that they need, in elements.
uint64_t planAverageOfFloats(const Call& call, const Method& method, const Layout& layout, uint32_t rank,
                             const std::function<void(Action)>& append) {
  using scheduling::Extent;
  const std::vector<uint64_t>& counts = call.problem.counts;
  const uint64_t slices = slicesOfAverage(call);
  uint64_t scratch = 0;
  uint32_t round = 0;
  // One place is in the caller's buffer and the other in the copy.
  const auto convert = [&](Arithmetic::Kind kind, Place callers, Place wide, uint64_t count) {
    callers.offset *= sizeOf(call.type);
    wide.offset *= sizeOf(call.carrier());
    const bool widens = kind == Arithmetic::Kind::kWiden;
    append({.kind = Action::Kind::kCompute,
            .arithmetic = kind,
            .type = call.type,
            .op = call.op,
            .round = round,
            .bytes = count * sizeOf(call.carrier()),
            .to = widens ? wide : callers,
            .left = widens ? callers : wide});
  };
  for (uint64_t index = 0; index < slices; ++index, ++round) {
    Call slice = call;
    for (uint64_t& count : slice.problem.counts) count = Extent{0, count}.part(index, slices).count;
    Schedule schedule = makeSchedule(slice.problem, method, layout, rank);
    auto [copy, sum] = moveToWidenedCopy(schedule, slice, rank);
    scratch = std::max(scratch, schedule.scratch);

    if (slices == 1) convert(Arithmetic::Kind::kWiden, {Space::kInput}, copy, call.totalCount());
    for (uint64_t block = 0, offset = 0; slices > 1 && block < counts.size(); offset += counts[block++]) {
      const Extent share = Extent{offset, counts[block]}.part(index, slices);
      convert(Arithmetic::Kind::kWiden, {Space::kInput, share.offset}, copy, share.count);
      copy.offset += share.count;
    }
    const uint32_t firstRound = round;
    for (Step& step : schedule.steps) {
      round = step.round += firstRound;
      append(actionFor(step, call));
    }
    const Extent own = Extent{0, counts.empty() ? call.problem.count : counts[rank]}.part(index, slices);
    convert(Arithmetic::Kind::kAverage, {Space::kOutput, own.offset}, sum, own.count);
  }
  return scratch;
}

}  // namespace

uint64_t blockOffset(const Problem& problem, uint32_t rank) {
  return problem.counts.empty() ? 0
                                : std::accumulate(problem.counts.begin(), problem.counts.begin() + rank, uint64_t{0});
}

Plan::Plan(const Call& call, const Method& method, bool inPlace, const Layout& layout, uint32_t rank) {
  const uint64_t elementBytes = sizeOf(call.carrier());
  Hazards hazards(call.problem, elementBytes, inPlace, rank);
  std::map<std::pair<Action::Kind, uint32_t>, uint32_t> lastOnPipe;
  std::optional<uint32_t> lastNetworkRound;
  const auto append = [&](Action action) {
    const auto index = static_cast<uint32_t>(actions.size());
    if (action.kind == Action::Kind::kCompute) {
      const bool copies = action.arithmetic == Arithmetic::Kind::kCopy;
      if (action.bytes == 0 || (copies && hazards.address(action.to) == hazards.address(action.left))) return;
    } else {
      action.previousOnPipe =
          std::exchange(lastOnPipe.try_emplace({action.kind, action.peer}, kNone).first->second, index);
      if (action.peer >= layout.ranks() || layout.nodeOf(action.peer) != layout.nodeOf(rank)) {
        networkRounds += std::exchange(lastNetworkRound, action.round) != action.round;
      }
    }
    action.pieces = std::max<uint64_t>(divideRoundingUp(action.bytes, kPieceBytes), 1);
    // Widening is all that reads the input, and an element's average is stored only after that, so in place neither
    // waits for the other. Their bytes are those of the copy, which may be twice the caller's.
    const bool readsInput = action.arithmetic == Arithmetic::Kind::kWiden;
    const bool writesOutput = action.arithmetic == Arithmetic::Kind::kAverage && action.left.space == Space::kScratch;
    if (action.kind != Action::Kind::kReceive && !readsInput) hazards.touch(action, index, action.left, false);
    if (action.arithmetic == Arithmetic::Kind::kCombine) hazards.touch(action, index, action.right, false);
    if (action.kind != Action::Kind::kSend && !writesOutput) hazards.touch(action, index, action.to, true);
    actions.push_back(std::move(action));
  };

  if (call.averagesFloats()) {
    scratchBytes = planAverageOfFloats(call, method, layout, rank, append) * elementBytes;
  } else {
    const Schedule schedule = makeSchedule(call.problem, method, layout, rank);
    scratchBytes = schedule.scratch * elementBytes;
    for (const Step& step : schedule.steps) append(actionFor(step, call));
  }
  for (const auto& [pipe, last] : lastOnPipe) lastOnPipes.push_back(last);
  if (call.reduces() && call.op == ReduceOp::kAvg && !call.averagesFloats()) {
    const uint64_t count = call.problem.counts.empty() ? call.problem.count : call.problem.counts[rank];
    append({.kind = Action::Kind::kCompute,
            .arithmetic = Arithmetic::Kind::kDivide,
            .type = call.type,
            .op = call.op,
            .round = actions.empty() ? 0 : actions.back().round,
            .bytes = count * elementBytes,
            .to = {Space::kOutput},
            .left = {Space::kOutput}});
  }
}

}  // namespace hushring
