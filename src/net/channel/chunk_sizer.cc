#include "net/channel/chunk_sizer.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/bytes.h"
#include "crypto/segment.h"

namespace hushring {
namespace {

// Up to this size, sealing inline is quicker than handing the work to another thread.
constexpr uint64_t kInlineBytes = 64 << 10;
// With this many messages waiting, they overlap each other, and splitting them would only add overhead.
constexpr unsigned kManyQueued = 3;
// The model does not count CPU time, so a finer cut or another thread has to gain this much.
constexpr double kWorthwhile = 0.98;

Cut bestCut(const EngineCost& engine, const LinkCost& link, uint64_t segments, unsigned width, bool fullChunks) {
  Cut best;
  double bestTime = std::numeric_limits<double>::infinity();
  for (unsigned ways = 1; ways <= std::min<unsigned>(width, kMaxChunkSegments); ++ways) {
    for (auto size = std::min<unsigned>(segments, kMaxChunkSegments); size >= ways; size /= 2) {
      const double time = predictMicroseconds(engine, link, segments * kSegmentBytes, {size, ways});
      if (time < bestTime * kWorthwhile) {
        best = {size, ways};
        bestTime = time;
      }
      if (fullChunks) break;
    }
  }
  return best;
}

}  // namespace

double predictMicroseconds(const EngineCost& engine, const LinkCost& link, uint64_t messageBytes, Cut cut) {
  const uint64_t chunkBytes = std::clamp<uint64_t>(messageBytes, 1, cut.segments * kSegmentBytes);
  const auto chunks = static_cast<double>(std::max<uint64_t>(divideRoundingUp(messageBytes, chunkBytes), 1));
  const double seal = engine.microseconds(chunkBytes, std::max(cut.ways, 1U));
  const double transmit = static_cast<double>(chunkBytes) / (1e3 * link.rate);
  return 2 * seal + (chunks - 1) * std::max(seal, transmit) + link.latency + transmit;
}

ChunkSizer::ChunkSizer(Place place, const EngineCost& engine, const LinkCost& link, unsigned width, bool fullChunks)
    : place_(place), width_(width) {
  for (size_t i = 0; i < bySize_.size(); ++i) bySize_[i] = bestCut(engine, link, uint64_t{1} << i, width, fullChunks);
}

Cut ChunkSizer::choose(uint64_t messageBytes, unsigned queued) const {
  const uint64_t segments = std::max<uint64_t>(divideRoundingUp<uint64_t>(messageBytes, kSegmentBytes), 1);
  Cut cut = bySize_[std::min<size_t>(std::bit_width(segments - 1), bySize_.size() - 1)];
  if (queued >= kManyQueued) cut = {kMaxChunkSegments, std::max(width_ / queued, 1U)};
  if (place_ == Place::kHost && (width_ == 1 || messageBytes <= kInlineBytes)) cut.ways = 0;
  return cut;
}

}  // namespace hushring
