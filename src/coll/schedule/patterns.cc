#include "coll/schedule/patterns.h"

#include <bit>

namespace hushring::scheduling {
namespace {

// Runs `allreduce` on a power of two of the members. Each of the others has a neighbour stand in for it.
template <class Allreduce>
void onPowerOfTwo(Operand& operand, const Team& team, Extent extent, Allreduce allreduce) {
  const uint32_t surplus = team.size() - std::bit_floor(team.size());
  const bool paired = team.self < 2 * surplus;
  const uint32_t neighbour = paired ? team.ranks[team.self ^ 1] : 0;
  if (paired && team.self % 2 == 1) {
    operand.handOver(neighbour, {extent});
    operand.endRound();
    operand.receive(neighbour, {extent});
    operand.endRound();
    return;
  }
  Team core{.self = paired ? team.self / 2 : team.self - surplus};
  for (uint32_t i = 0; i < team.size(); i += i < 2 * surplus ? 2 : 1) core.ranks.push_back(team.ranks[i]);

  if (paired) operand.receiveAndAdd(neighbour, {extent});
  operand.endRound();
  allreduce(core);
  if (paired) operand.send(neighbour, {extent});
  operand.endRound();
}

Extents unlessEmpty(Extent extent) { return extent.count ? Extents{extent} : Extents(); }

// The nearest partner, which may share the node, gets the largest half.
void halveAndDouble(Operand& operand, const Team& team, Extent extent, uint32_t distance) {
  if (distance == team.size()) return;
  const uint32_t peer = team.ranks[team.self ^ distance];
  const bool upper = team.self & distance;
  const Extent mine = extent.part(upper, 2), theirs = extent.part(!upper, 2);
  operand.handOver(peer, unlessEmpty(theirs));
  operand.receiveAndAdd(peer, unlessEmpty(mine));
  operand.endRound();
  halveAndDouble(operand, team, mine, 2 * distance);
  operand.send(peer, unlessEmpty(mine));
  operand.receive(peer, unlessEmpty(theirs));
  operand.endRound();
}

}  // namespace

void ringReduceScatter(Operand& operand, const Team& team, const Blocks& blocks) {
  for (uint32_t turn = 1; turn < team.size(); ++turn) {
    operand.handOver(team.ranks[team.ahead(1)], blocks.run(team.behind(turn)));
    operand.receiveAndAdd(team.ranks[team.behind(1)], blocks.run(team.behind(turn + 1)));
    operand.endRound();
  }
}

void ringAllgather(Operand& operand, const Team& team, const Blocks& blocks) {
  for (uint32_t turn = 1; turn < team.size(); ++turn) {
    operand.send(team.ranks[team.ahead(1)], blocks.run(team.behind(turn - 1)));
    operand.receive(team.ranks[team.behind(1)], blocks.run(team.behind(turn)));
    operand.endRound();
  }
}

void shiftReduceScatter(Operand& operand, const Team& team, const Blocks& blocks, const std::vector<Stride>& strides) {
  for (auto stride = strides.rbegin(); stride != strides.rend(); ++stride) {
    // The last peer's run may be short. Adding it first leaves the sum in one piece.
    for (uint32_t j = stride->peers; j > 0; --j) {
      const uint32_t peer = team.ahead(j * stride->distance);
      operand.handOver(team.ranks[peer], blocks.run(peer, stride->width(j, team.size())));
    }
    for (uint32_t j = stride->peers; j > 0; --j) {
      const uint32_t peer = team.behind(j * stride->distance);
      operand.receiveAndAdd(team.ranks[peer], blocks.run(team.self, stride->width(j, team.size())));
    }
    operand.endRound();
  }
}

void shiftAllgather(Operand& operand, const Team& team, const Blocks& blocks, const std::vector<Stride>& strides) {
  for (const Stride stride : strides) {
    for (uint32_t j = 1; j <= stride.peers; ++j) {
      const uint32_t peer = team.behind(j * stride.distance);
      operand.send(team.ranks[peer], blocks.run(team.self, stride.width(j, team.size())));
    }
    for (uint32_t j = 1; j <= stride.peers; ++j) {
      const uint32_t peer = team.ahead(j * stride.distance);
      operand.receive(team.ranks[peer], blocks.run(peer, stride.width(j, team.size())));
    }
    operand.endRound();
  }
}

void recursiveDoubling(Operand& operand, const Team& team, Extent extent) {
  onPowerOfTwo(operand, team, extent, [&](const Team& core) {
    for (uint32_t distance = 1; distance < core.size(); distance *= 2) {
      const uint32_t peer = core.ranks[core.self ^ distance];
      operand.send(peer, {extent});
      operand.receiveAndAdd(peer, {extent});
      operand.endRound();
    }
  });
}

void halvingAndDoubling(Operand& operand, const Team& team, Extent extent) {
  onPowerOfTwo(operand, team, extent, [&](const Team& core) { halveAndDouble(operand, core, extent, 1); });
}

}  // namespace hushring::scheduling
