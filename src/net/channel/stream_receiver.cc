#include "net/channel/stream_receiver.h"

namespace hushring {

StreamReceiver::StreamReceiver(Session session, Workspace& workspace, const Profile& profile, const LinkCost& link)
    : Receiver(session, workspace, profile, link) {
  for (DataSocket& socket : session.sockets) links_.emplace_back(std::move(socket), workspace.threadPool);
}

bool StreamReceiver::stopDataLinks() noexcept {
  bool quiet = true;
  for (ReceiveLink& dataLink : links_) quiet &= dataLink.abandon();
  return quiet;
}

// Runs a read, but ignores its error while earlier pieces are pending, so that data from before the failure is
// delivered first. An ended stream fails again on the next read.
template <class Attempt>
bool StreamReceiver::read(size_t piecesBefore, Attempt attempt) {
  try {
    if (onSocket(attempt)) return true;
  } catch (const Error&) {
    if (piecesBefore == 0) throw;
  }
  starved_ = true;
  return false;
}

bool StreamReceiver::advance() {
  using enum Piece::Stage;
  starved_ = false;
  bool moved = cutNext();
  for (size_t i = 0; i < pieces_.size(); ++i) {
    Piece& piece = pieces_[i];
    if (piece.stage == kInSocket) {
      if (!read(i, [&] { return links_[piece.dataLink].pump(); })) continue;
      piece.stage = kForEngine;
      busyLinks_ &= ~(1U << piece.dataLink);
      moved = true;
    }
    if (piece.stage != kDone) moved |= runEngine(piece);
  }
  // Only bytes that are due count, or junk on one socket could make up for what is withheld on another.
  uint64_t received = busyLinks_ == 0 ? links_[currentLink_].bytesAhead() : 0;
  for (const ReceiveLink& dataLink : links_) received += dataLink.bytesMoved();
  watchForLoss(received, starved_);
  return retire() || moved;
}

bool StreamReceiver::cutNext() {
  Request* request = nextReceive();
  if (!request || busyLinks_ >> currentLink_ & 1) return false;
  ReceiveLink& dataLink = links_[currentLink_];
  if (!inRecord()) {
    if (!read(pieces_.size(), [&] { return dataLink.awaitHeader(); })) return false;
    if (!beginRecord(dataLink.takeHeader(), *request)) return false;
  }
  if (!prepareKey(*request)) return false;

  // A record may be taken in several pieces, when staging slots are short. Bytes that came with its header need the
  // CPU.
  Piece* piece = cutPiece(recordSegments(), chooseCut().ways, recordIsWhole_ && dataLink.bytesAhead() == 0);
  if (!piece) return false;
  piece->trace.start("receive");
  piece->stage = Piece::Stage::kInSocket;
  piece->dataLink = currentLink_;
  busyLinks_ |= 1U << currentLink_;
  dataLink.begin(request->region->recordKind(), piece->chunk, poolOf(piece->chunk.stagedOnDevice));
  recordIsWhole_ = advanceRecord(*piece);
  if (recordIsWhole_) currentLink_ = (currentLink_ + 1) % links_.size();
  return true;
}

}  // namespace hushring
