// (k,t)-chopping, from "CryptMPI: A Fast Encrypted MPI Library": a large message goes as k chunks, so that sealing,
// sending and opening overlap, and t threads or blocks seal each chunk.
#pragma once

#include "base/profile.h"

namespace hushring {

struct Cut {
  unsigned segments = 1;  // in a chunk
  unsigned ways = 0;      // t; 0 is the calling thread, with no hand-off

  bool operator==(const Cut&) const = default;
};

// With s = m / k, the time is 2 Tenc(s, t) + (k - 1) max(Tenc(s, t), beta s) + alpha + beta s.
double predictMicroseconds(const EngineCost& engine, const LinkCost& link, uint64_t messageBytes, Cut cut);

// Solves the model once for each power of two, so that choosing costs a look-up.
class ChunkSizer {
 public:
  enum class Place { kHost, kDevice };

  // `width` is the most threads or blocks that can work at once. With `fullChunks` only the ways are chosen.
  ChunkSizer(Place place, const EngineCost& engine, const LinkCost& link, unsigned width, bool fullChunks = false);

  // `queued` counts the messages or chunks that the connection has to work on, this one included.
  Cut choose(uint64_t messageBytes, unsigned queued) const;

 private:
  Place place_;
  unsigned width_;
  std::array<Cut, 16> bySize_;  // up to 2^i segments
};

}  // namespace hushring
