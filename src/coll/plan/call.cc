#include "coll/plan/call.h"

#include <numeric>

#include "base/error.h"

namespace hushring {
namespace {

constexpr const char* kCollectiveNames[] = {"allreduce", "reduce-scatter", "allgather", "broadcast", "barrier"};

std::string describe(const CallSummary& call) {
  const char* name = kCollectiveNames[static_cast<size_t>(call.collective)];
  const std::string elements = concat(name, '(', call.count, " x ", nameOf(call.type));
  switch (call.collective) {
    case Collective::kAllreduce:
      return concat(elements, ", ", nameOf(call.op), ", ", nameOf(call.algorithm), ')');
    case Collective::kReduceScatter:
      return concat(elements, ", ", nameOf(call.op), ')');
    case Collective::kAllgather:
      return elements + ')';
    case Collective::kBroadcast:
      return concat(elements, ", root ", call.root, ')');
    case Collective::kBarrier:
      break;
  }
  return name;
}

const char* difference(const CallSummary& a, const CallSummary& b) {
  if (a.collective != b.collective) return "the collective";
  if (a.type != b.type) return "the type";
  if (a.count != b.count) return "the count";
  if (a.op != b.op) return "the operation";
  if (a.root != b.root) return "the root";
  if (a.algorithm != b.algorithm) return "the algorithm";
  if (a.collective == Collective::kAllreduce) return "the masking, or the algorithm's parameters";
  return "the count of each rank";
}

}  // namespace

uint64_t Call::totalCount() const {
  return std::accumulate(problem.counts.begin(), problem.counts.end(), problem.count);
}

uint64_t Call::hash() const {
  uint64_t state = 0;
  const auto mix = [&](auto value) {
    state = (state + static_cast<uint64_t>(value) + 1) * 0x9E3779B97F4A7C15;
    state ^= state >> 32;
  };
  mix(problem.collective);
  mix(problem.count);
  mix(problem.root);
  mix(type);
  mix(op);
  mix(algorithm);
  for (const uint64_t count : problem.counts) mix(count);
  if (method) {
    mix(method->algorithm);
    mix(method->leaders);
    mix(method->bruckShort);
    for (const uint32_t factor : method->bruckFactors) mix(factor);
  }
  if (const auto& format = masking.format) {
    mix(format->scheme);
    mix(format->gamma);
    mix(format->ownExponents);
    mix(format->exponent);
  }
  return state;
}

CallSummary CallSummary::of(const Call& call, uint64_t sequence) {
  return {sequence,          false,      call.problem.collective, call.type, call.op, call.algorithm, call.problem.root,
          call.totalCount(), call.hash()};
}

CallSummary::Encoded CallSummary::encode() const {
  Encoded bytes;
  Writer(bytes)
      .number(sequence)
      .number<uint8_t>(leaving)
      .number(static_cast<uint8_t>(collective))
      .number(static_cast<uint8_t>(type))
      .number(static_cast<uint8_t>(op))
      .number(static_cast<uint8_t>(algorithm))
      .number(root)
      .number(count)
      .number(hash);
  return bytes;
}

CallSummary CallSummary::decode(const Encoded& bytes) {
  Reader reader(bytes);
  const auto below = [&](size_t limit) {
    const auto value = reader.number<uint8_t>();
    if (value >= limit) throw Error(Error::kRemote, "a peer described a call that does not exist");
    return value;
  };
  return {reader.number<uint64_t>(),
          below(2) != 0,
          static_cast<Collective>(below(std::size(kCollectiveNames))),
          static_cast<DataType>(below(kDataTypes)),
          static_cast<ReduceOp>(below(kReduceOps)),
          static_cast<Algorithm>(below(kAlgorithmNames.size())),
          reader.number<uint32_t>(),
          reader.number<uint64_t>(),
          reader.number<uint64_t>()};
}

void requireAgreement(const CallSummary& ours, uint32_t rank, const CallSummary& theirs, uint32_t peer) {
  if (theirs.leaving && theirs.sequence <= ours.sequence) {
    throw Error(Error::kRemote, "rank ", peer, " destroyed its communicator, but rank ", rank, " called ",
                describe(ours));
  }
  if (theirs.leaving || theirs.sequence != ours.sequence || theirs.hash == ours.hash) return;
  throw Error(Error::kRemote, "the ranks disagree on ", difference(ours, theirs), ": rank ", rank, " called ",
              describe(ours), " and rank ", peer, ' ', describe(theirs));
}

}  // namespace hushring
