// The plans for one block of a masked allreduce. Each of its three vectors is an ordinary allreduce, in place.
#pragma once

#include "coll/group/member.h"
#include "coll/plan/plan.h"

namespace hushring::hear {

struct BlockPlan {
  struct Part {
    Call call;
    Plan plan;
  };

  // `method` is the best one for reducing the codewords among the ranks. The exponents and the tags follow it, so they
  // add a fixed share of bytes, and they stay among the ranks even where `reducers` combine the codewords.
  BlockPlan(const Format& format, uint64_t elements, const Method& method, uint32_t reducers, const Layout& layout,
            uint32_t rank);

  uint64_t count;
  Part codewords;
  std::optional<Part> exponents, tags;
};

Call allreduceOf(Combination combination, uint64_t bytes);

// The size of a whole block's codewords: a power of two, of at most `limit` bytes.
uint64_t blockBytesFor(const Layout& layout, uint64_t limit);

// How many blocks are reduced together, so that each round keeps `bytesInFlight`, a round trip's worth, on a node's
// link. Together they have at most `limit` bytes, unless one alone has more.
uint32_t batchBlocksFor(uint64_t bytesInFlight, uint64_t blockBytes, uint64_t limit);

// Decides how an allreduce travels. Where the options allow no scheme it is sealed, never masked more weakly.
Masking maskingFor(const Call& call, Options options, const HearSettings& agreed, const Layout& layout);

}  // namespace hushring::hear
