#include "net/channel/sender.h"

namespace hushring {

Sender::Sender(Session& session, Workspace& workspace, const Profile& profile, const LinkCost& link)
    : Channel(Engine::Operation::kSeal, session, workspace, profile, link), rekeyBytes_(session.rekeyBytes) {}

Channel::Piece* Sender::cutRecord(Cut cut) {
  const Request& request = *current();
  const uint64_t segments = std::min({segmentsIn(bytesLeft()), uint64_t{cut.segments}, rekeyBytes_ / kSegmentBytes});
  if (!request.region->masked && !keys_.fits(std::min(bytesLeft(), segments * kSegmentBytes), rekeyBytes_)) {
    if (!keys_.advance()) return nullptr;
    announceKey_ = true;
  }
  Piece* piece = cutPiece(segments, cut.ways);
  if (!piece) return nullptr;
  piece->header = {piece->region.recordKind(), std::exchange(announceKey_, false),
                   static_cast<uint16_t>(piece->chunk.segments()), request.tag, request.bytes};
  return piece;
}

}  // namespace hushring
