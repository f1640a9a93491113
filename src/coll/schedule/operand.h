// One rank's view of a collective's whole vector. It knows where each part's latest value lies, so that algorithms
// speak only of extents, and nothing is copied until it has to be.
#pragma once

#include <map>

#include "coll/schedule/blocks.h"
#include "coll/schedule/recorder.h"

namespace hushring::scheduling {

// Within a round, send before receiving or adding.
class Operand {
 public:
  // The parts of the whole that this rank's two buffers stand for.
  Operand(Recorder& recorder, Extent input, Extent output);

  Recorder& recorder() const { return recorder_; }
  void endRound() { recorder_.endRound(); }

  void send(uint32_t peer, const Extents& extents);
  // Sends values that this rank has no more use for.
  void handOver(uint32_t peer, const Extents& extents);
  // Replaces values. They must belong in the output.
  void receive(uint32_t peer, const Extents& extents);
  void receiveAndAdd(uint32_t peer, const Extents& extents);

  // Where the extent lies in one piece, after a copy if it did not.
  Place locate(Extent extent);
  void add(Extent extent, Place addend);
  // The extent's place in the output, where the caller is about to put its next value.
  Place overwrite(Extent extent);

  // Copies to the output what is not there yet.
  void finish();

 private:
  struct Piece {
    Extent extent;
    Place place;
  };

  Place inOutput(Extent extent) const { return {Place::Space::kOutput, extent.offset - output_.offset}; }
  Place placeAt(uint64_t offset) const;
  std::vector<Piece> piecesOf(Extent extent) const;
  void addInto(Place sum, Extent extent, Place addend);
  void moved(Extent extent, Place place);

  Recorder& recorder_;
  Extent output_;
  std::map<uint64_t, Place> places_;  // each holds from its offset to the next
};

}  // namespace hushring::scheduling
