#include "coll/schedule/operand.h"

namespace hushring::scheduling {

Operand::Operand(Recorder& recorder, Extent input, Extent output)
    : recorder_(recorder), output_(output), places_{{0, {Place::Space::kOutput, 0}}} {
  if (input.count != 0) moved(input, {Place::Space::kInput, 0});
}

void Operand::send(uint32_t peer, const Extents& extents) {
  for (const Extent extent : extents) recorder_.send(peer, extent.count ? locate(extent) : Place(), extent.count);
}

void Operand::handOver(uint32_t peer, const Extents& extents) {
  send(peer, extents);
  for (const Extent extent : extents) recorder_.giveBack(placeAt(extent.offset), extent.count);
}

void Operand::receive(uint32_t peer, const Extents& extents) {
  for (const Extent extent : extents) {
    recorder_.receive(peer, extent.count ? overwrite(extent) : Place{Place::Space::kOutput}, extent.count);
  }
}

void Operand::receiveAndAdd(uint32_t peer, const Extents& extents) {
  for (const Extent extent : extents) {
    if (extent.count == 0) {
      receive(peer, {extent});
      continue;
    }
    const Place arrival = recorder_.borrow(extent.count);
    recorder_.receive(peer, arrival, extent.count);
    if (output_.holds(extent)) {
      add(extent, arrival);
      recorder_.giveBack(arrival, extent.count);
    } else {
      addInto(arrival, extent, arrival);
    }
  }
}

Place Operand::locate(Extent extent) {
  const std::vector<Piece> pieces = piecesOf(extent);
  if (pieces.size() == 1) return pieces[0].place;
  const Place whole = output_.holds(extent) ? inOutput(extent) : recorder_.borrow(extent.count);
  for (const auto& [part, place] : pieces) {
    const Place to = whole + (part.offset - extent.offset);
    if (place != to) recorder_.copyAhead(to, place, part.count);
    recorder_.giveBack(place, part.count);
  }
  moved(extent, whole);
  return whole;
}

void Operand::add(Extent extent, Place addend) { addInto(inOutput(extent), extent, addend); }

Place Operand::overwrite(Extent extent) {
  moved(extent, inOutput(extent));
  return inOutput(extent);
}

void Operand::finish() {
  for (const auto& [part, place] : piecesOf(output_)) {
    if (place != inOutput(part)) recorder_.copy(inOutput(part), place, part.count);
  }
}

Place Operand::placeAt(uint64_t offset) const {
  const auto& [start, place] = *std::prev(places_.upper_bound(offset));
  return place + (offset - start);
}

std::vector<Operand::Piece> Operand::piecesOf(Extent extent) const {
  std::vector<Piece> pieces;
  auto next = places_.upper_bound(extent.offset);
  for (uint64_t offset = extent.offset; offset < extent.end();) {
    const auto& [start, place] = *std::prev(next);
    const uint64_t end = next == places_.end() || next->first >= extent.end() ? extent.end() : (next++)->first;
    pieces.push_back({{offset, end - offset}, place + (offset - start)});
    offset = end;
  }
  return pieces;
}

void Operand::addInto(Place sum, Extent extent, Place addend) {
  for (const auto& [part, place] : piecesOf(extent)) {
    const uint64_t skipped = part.offset - extent.offset;
    recorder_.reduce(sum + skipped, place, addend + skipped, part.count);
    recorder_.giveBack(place, part.count);
  }
  moved(extent, sum);
}

// Keeps no entry that merely continues the one before it.
void Operand::moved(Extent extent, Place place) {
  const Place after = placeAt(extent.end());
  const bool continues = extent.offset != 0 && placeAt(extent.offset - 1) + 1 == place;
  places_.erase(places_.lower_bound(extent.offset), places_.upper_bound(extent.end()));
  if (!continues) places_.emplace(extent.offset, place);
  if (after != place + extent.count) places_.emplace(extent.end(), after);
}

}  // namespace hushring::scheduling
