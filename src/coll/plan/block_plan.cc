#include "coll/plan/block_plan.h"

#include <algorithm>
#include <bit>

namespace hushring::hear {
namespace {

// A block is cut again for each node, so it grows with the nodes.
constexpr uint64_t kBytesPerNode = 512 << 10, kLargestBlockBytes = 16 << 20;
constexpr uint64_t kMostBatchBlocks = 16, kLargestBatchBytes = 32 << 20;

BlockPlan::Part partFor(Combination combination, uint64_t bytes, const Method& method, const Layout& layout,
                        uint32_t rank) {
  const Call call = allreduceOf(combination, bytes);
  return {call, Plan(call, method, true, layout, rank)};
}

// As many ranks of a node as can take a slice each, so that the node sends its sum once.
Method byReducers(uint32_t reducers, const Layout& layout) {
  return {.algorithm = Algorithm::kMlRing, .leaders = layout.smallestNode(), .reducers = reducers};
}

}  // namespace

BlockPlan::BlockPlan(const Format& format, uint64_t elements, const Method& method, uint32_t reducers,
                     const Layout& layout, uint32_t rank)
    : count(elements),
      codewords(partFor(format.codewords(), format.codewordBytes(count),
                        reducers ? byReducers(reducers, layout) : method, layout, rank)) {
  if (const uint64_t bytes = format.exponentBytes(count)) {
    exponents = partFor(format.exponents(), bytes, method, layout, rank);
  }
  if (const uint64_t bytes = format.tagBytes(count)) tags = partFor(format.tags(), bytes, method, layout, rank);
}

Call allreduceOf(Combination combination, uint64_t bytes) {
  const auto [type, op] = combination;
  return {{.collective = Collective::kAllreduce, .count = bytes / sizeOf(type), .ordered = isFloat(type)}, type, op};
}

uint64_t blockBytesFor(const Layout& layout, uint64_t limit) {
  return std::bit_floor(std::min({layout.nodes() * kBytesPerNode, kLargestBlockBytes, limit}));
}

// A ring's round sends kBytesPerNode of each block, and lasts half a round trip.
uint32_t batchBlocksFor(uint64_t bytesInFlight, uint64_t blockBytes, uint64_t limit) {
  const uint64_t most = std::min(kMostBatchBlocks, std::min(kLargestBatchBytes, limit) / blockBytes);
  return std::max<uint64_t>(std::min(bytesInFlight / (2 * kBytesPerNode), most), 1);
}

Masking maskingFor(const Call& call, Options options, const HearSettings& agreed, const Layout& layout) {
  if (!agreed.on || layout.nodes() == 1 || call.problem.count == 0) return {};
  options.verify = agreed.verify;
  options.plainAdder = agreed.innerCollNet;
  if (const Choice choice = choose(call.type, call.op, layout.ranks(), options); choice.format) {
    return {choice.format, agreed.reducers()};
  }
  // The ranks themselves may be able to combine what an inner CollNet cannot.
  options.plainAdder = false;
  const Choice choice = choose(call.type, call.op, layout.ranks(), options);
  return {.format = choice.format, .fallback = !choice.format};
}

}  // namespace hushring::hear
