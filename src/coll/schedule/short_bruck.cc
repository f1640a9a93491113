// Bruck's allreduce for short vectors, in which every message holds whole vectors.
#include "coll/schedule/patterns.h"

namespace hushring::scheduling {
namespace {

// With S(n) the sum over n members from this one on, and d the distance, the operand holds S(d) and `rest` holds
// S(size mod d). Members add in different orders.
void prefixSums(Operand& operand, const Team& team, Extent extent, const std::vector<Stride>& strides) {
  Recorder& recorder = operand.recorder();
  const uint64_t count = extent.count;
  Place rest;
  for (const Stride& stride : strides) {
    const uint32_t distance = stride.distance;
    const bool last = &stride == &strides.back(), hasRest = team.size() % distance != 0;
    // The next rest, or in the last step the total, is this many of S(d) and then a rest.
    const uint32_t whole = last ? team.size() / distance : team.size() / distance % (stride.peers + 1);
    const uint32_t sums = last ? whole - 1 : stride.peers;

    const Place sum = operand.locate(extent);
    for (uint32_t j = 1; j <= sums; ++j) recorder.send(team.ranks[team.behind(j * distance)], sum, count);
    if (whole != 0 && hasRest) {
      recorder.send(team.ranks[team.behind(whole * distance)], rest, count);
      recorder.giveBack(rest, count);
    }
    for (uint32_t j = 1; j <= stride.peers; ++j) {
      const uint32_t peer = team.ranks[team.ahead(j * distance)];
      if (last || j != whole) {
        operand.receiveAndAdd(peer, {extent});
        continue;
      }
      const Place arrival = recorder.borrow(count);
      recorder.receive(peer, arrival, count);
      rest = recorder.borrow(count);
      if (hasRest) {
        recorder.receive(peer, rest, count);
        recorder.reduce(rest, operand.locate(extent), rest, count);
      } else {
        recorder.copy(rest, operand.locate(extent), count);
      }
      operand.add(extent, arrival);
      recorder.giveBack(arrival, count);
    }
    operand.endRound();
  }
}

}  // namespace

void sumOfRows(Operand& operand, const Team& team, Extent extent, const std::vector<Stride>& strides) {
  const uint32_t size = team.size();
  if (size == 1) return;
  Recorder& recorder = operand.recorder();
  const uint64_t count = extent.count;

  // Row k is from the member k ahead. Row 0 joins the others in the scratch only if it has to travel with them.
  const Place own = operand.locate(extent);
  const uint32_t firstRow = strides.size() > 1 && strides[1].width(1, size) > 1 ? 0 : 1;
  const Place rows = recorder.borrow((size - firstRow) * count);
  const auto row = [&](uint32_t k) { return k == 0 ? own : rows + (k - firstRow) * count; };
  if (firstRow == 0) recorder.copy(rows, own, count);

  for (const Stride stride : strides) {
    for (uint32_t j = 1; j <= stride.peers; ++j) {
      const uint32_t distance = j * stride.distance, width = stride.width(j, size);
      recorder.send(team.ranks[team.behind(distance)], width == 1 ? own : rows, width * count);
      recorder.receive(team.ranks[team.ahead(distance)], row(distance), width * count);
    }
    if (stride.distance != strides.back().distance) recorder.endRound();
  }

  // Writing the output any sooner would, in place, destroy this member's row.
  const auto rowOf = [&](uint32_t member) { return row((member + size - team.self) % size); };
  const Place partial = rowOf(team.self == 0);
  for (uint32_t member = 1; member < size; ++member) {
    const Place to = member + 1 == size ? operand.overwrite(extent) : partial;
    recorder.reduce(to, member == 1 ? rowOf(0) : partial, rowOf(member), count);
  }
  recorder.giveBack(rows, (size - firstRow) * count);
  recorder.endRound();
}

void shortBruck(Operand& operand, const Team& team, Extent extent, Factors factors, bool ordered) {
  uint32_t weight = 1;
  for (const auto& [radix, strides] : digitsOf(team.size(), factors)) {
    Team line{.self = team.self / weight % radix};  // those who differ in this digit alone
    for (uint32_t i = 0; i < radix; ++i) line.ranks.push_back(team.ranks[team.self - line.self * weight + i * weight]);
    (ordered ? sumOfRows : prefixSums)(operand, line, extent, strides);
    weight *= radix;
  }
}

}  // namespace hushring::scheduling
