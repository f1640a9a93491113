// The patterns of communication within one team of ranks, from which every schedule is put together.
#pragma once

#include "coll/schedule/factors.h"
#include "coll/schedule/operand.h"

namespace hushring::scheduling {

struct Team {
  std::vector<uint32_t> ranks;
  uint32_t self = 0;  // an index into `ranks`

  uint32_t size() const { return ranks.size(); }
  // Indices on the circle, for distances of up to a turn.
  uint32_t ahead(uint32_t distance) const { return (self + distance) % size(); }
  uint32_t behind(uint32_t distance) const { return ahead(size() - distance); }
};

// Member i ends a reduce-scatter, and begins an all-gather, with block i.
void ringReduceScatter(Operand& operand, const Team& team, const Blocks& blocks);
void ringAllgather(Operand& operand, const Team& team, const Blocks& blocks);
void shiftReduceScatter(Operand& operand, const Team& team, const Blocks& blocks, const std::vector<Stride>& strides);
void shiftAllgather(Operand& operand, const Team& team, const Blocks& blocks, const std::vector<Stride>& strides);

// Allreduces of an extent that is not empty.
void recursiveDoubling(Operand& operand, const Team& team, Extent extent);
void halvingAndDoubling(Operand& operand, const Team& team, Extent extent);
// Every member gathers all vectors, and adds them in the members' order.
void sumOfRows(Operand& operand, const Team& team, Extent extent, const std::vector<Stride>& strides);
void shortBruck(Operand& operand, const Team& team, Extent extent, Factors factors, bool ordered);

}  // namespace hushring::scheduling
