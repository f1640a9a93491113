#include "coll/plan/planner.h"

#include <algorithm>

#include "coll/schedule/selection.h"

namespace hushring {
namespace {

constexpr size_t kMostRecent = 512;

// Sums and products of floats depend on the order. Their minima and maxima do not.
Call withOrder(Call call) {
  call.problem.ordered = call.reduces() && isFloat(call.type) && call.op != ReduceOp::kMin && call.op != ReduceOp::kMax;
  return call;
}

}  // namespace

Planner::Planner(const Layout& layout, uint32_t rank, Profile profile, uint64_t sliceBytes, uint64_t maskedBlockBytes)
    : layout_(layout),
      rank_(rank),
      profile_(std::move(profile)),
      sliceBytes_(sliceBytes),
      maskedBlockBytes_(maskedBlockBytes) {}

Method Planner::methodFor(const Call& call) const {
  if (call.method) return *call.method;
  return chooseMethod(withOrder(call).problem, sizeOf(call.carrier()), call.algorithm, layout_, profile_,
                      profile_.link.value_or(LinkCost()));
}

void Planner::check(const Call& call) const {
  if (call.reduces() && isFloat(call.type) && call.op > ReduceOp::kAvg) {
    throw Error(Error::kUsage, "the operation ", nameOf(call.op), " is for integers, and the type is ",
                nameOf(call.type));
  }
  if (call.problem.root >= layout_.ranks()) {
    throw Error(Error::kUsage, "the root is ", static_cast<int>(call.problem.root), ", and there are ", layout_.ranks(),
                " ranks");
  }
  const uint64_t most = kMaxMessageBytes / sizeOf(call.type);
  if (std::ranges::any_of(call.problem.counts, [&](uint64_t count) { return count > most; }) ||
      call.totalCount() > most) {
    throw Error(Error::kUsage, "a collective's buffer is over the limit of ", kMaxMessageBytes, " bytes");
  }
}

bool Planner::worksInPlace(const Call& call, const CallBuffers& buffers) const {
  const Problem& problem = call.problem;
  const uint64_t element = sizeOf(call.type), whole = call.totalCount() * element;
  const uint64_t block = problem.counts.empty() ? 0 : problem.counts[rank_] * element;
  const uint64_t ownBlock = blockOffset(problem, rank_) * element;
  const bool gathers = problem.collective == Collective::kAllgather;
  const bool scatters = problem.collective == Collective::kReduceScatter;
  const bool hasInput = problem.collective != Collective::kBroadcast || rank_ == problem.root;

  const auto input = reinterpret_cast<uintptr_t>(buffers.input), output = reinterpret_cast<uintptr_t>(buffers.output);
  const uint64_t inputBytes = gathers ? block : hasInput ? whole : 0, outputBytes = scatters ? block : whole;
  if ((!input && inputBytes > 0) || (!output && outputBytes > 0))
    throw Error(Error::kUsage, "a buffer's address is null");
  if (call.reduces() && (input | output) % element != 0) {
    throw Error(Error::kUsage, "a buffer of ", nameOf(call.type), " is not aligned to ", element, " bytes");
  }
  if (inputBytes == 0 || outputBytes == 0 || input + inputBytes <= output || output + outputBytes <= input)
    return false;
  if (input + (scatters ? ownBlock : 0) == output + (gathers ? ownBlock : 0)) return true;
  throw Error(Error::kUsage, "the input and the output overlap, and not in the way of a collective in place");
}

void Planner::planSealed(Program& program) const {
  const Call& call = program.call;
  Call part = withOrder(call);
  if (layout_.ranks() == 1 && part.op == ReduceOp::kAvg) part.op = ReduceOp::kSum;  // a copy
  if (call.problem.collective == Collective::kAllreduce && call.problem.count * sizeOf(call.carrier()) > sliceBytes_) {
    part.problem.count = sliceBytes_ / sizeOf(call.carrier());
    program.slices = (call.problem.count - 1) / part.problem.count;
    program.sliceBytes = part.problem.count * sizeOf(call.type);
    program.plans.emplace_back(part, methodFor(part), program.inPlace, layout_, rank_);
    part.problem.count = call.problem.count - program.slices * part.problem.count;
  }
  program.plans.emplace_back(part, methodFor(part), program.inPlace, layout_, rank_);
}

void Planner::planMasked(Program& program, const hear::Format& format) const {
  const uint64_t count = program.call.problem.count, whole = maskedBlockBytes_ / format.elementBytes;
  program.slices = (count - 1) / whole;
  program.sliceBytes = whole * sizeOf(format.type);
  const auto plan = [&](uint64_t elements) {
    Call codewords = hear::allreduceOf(format.codewords(), format.codewordBytes(elements));
    codewords.algorithm = program.call.algorithm;
    program.blocks.emplace_back(format, elements, methodFor(codewords), program.call.masking.reducers, layout_, rank_);
  };
  if (program.slices > 0) plan(whole);
  plan(count - program.slices * whole);
}

std::shared_ptr<const Program> Planner::prepare(const Call& call, const CallBuffers& buffers) {
  check(call);
  const bool inPlace = worksInPlace(call, buffers);
  const uint64_t hash = call.hash();
  const std::lock_guard lock(mutex_);
  if (const auto known = recent_.find(hash + inPlace); known != recent_.end()) {
    if (known->second->call == call && known->second->inPlace == inPlace) return known->second;
  }

  auto program = std::make_shared<Program>(Program{call, hash, inPlace});
  if (call.masking.format) {
    planMasked(*program, *call.masking.format);
  } else {
    planSealed(*program);
  }
  if (recent_.size() == kMostRecent) recent_.clear();
  return recent_[hash + inPlace] = std::move(program);
}

}  // namespace hushring
