// What every rank of a collective must ask for alike.
#pragma once

#include <optional>

#include "coll/schedule/schedule.h"
#include "engine/hear/format.h"

namespace hushring {

// What HEAR makes of an allreduce.
struct Masking {
  std::optional<hear::Format> format;  // without one, the allreduce is sealed
  uint32_t reducers = 0;               // outside the group; with none, the ranks reduce
  bool fallback = false;               // it is sealed, though masks were asked for

  bool operator==(const Masking&) const = default;
};

struct Call {
  Problem problem;
  DataType type = DataType::kUint8;
  ReduceOp op = ReduceOp::kSum;
  Algorithm algorithm = Algorithm::kAuto;
  std::optional<Method> method;  // overrides the choice, for measuring
  Masking masking;
  bool skipsNan = false;  // min and max of floats then ignore a NaN, as NCCL's do, and otherwise pass it on

  bool operator==(const Call&) const = default;

  bool reduces() const {
    return problem.collective == Collective::kAllreduce || problem.collective == Collective::kReduceScatter;
  }
  bool averagesFloats() const { return reduces() && op == ReduceOp::kAvg && isFloat(type); }
  // The type in which elements travel and are combined.
  DataType carrier() const { return averagesFloats() ? widened(type) : type; }
  // The number of elements, summed over all ranks' blocks where the collective has blocks.
  uint64_t totalCount() const;
  // Detects mistakes, not attacks: the ranks trust each other to make the same calls.
  uint64_t hash() const;
};

// A call as it is shown to another rank, in a fixed size.
struct CallSummary {
  using Encoded = std::array<uint8_t, 33>;

  uint64_t sequence = 0;
  bool leaving = false;  // in place of a call: the rank has destroyed its communicator
  Collective collective{};
  DataType type{};
  ReduceOp op{};
  Algorithm algorithm{};
  uint32_t root = 0;
  uint64_t count = 0, hash = 0;

  static CallSummary of(const Call& call, uint64_t sequence);
  Encoded encode() const;
  static CallSummary decode(const Encoded& bytes);
};

// Throws, naming the difference, if the two cannot both be right.
void requireAgreement(const CallSummary& ours, uint32_t rank, const CallSummary& theirs, uint32_t peer);

// A rank's buffers for a call. Unlike the Call, they need not agree between ranks.
struct CallBuffers {
  const uint8_t* input = nullptr;
  uint8_t* output = nullptr;
  bool onDevice = false;
};

}  // namespace hushring
