#include "net/channel/stream_sender.h"

namespace hushring {

StreamSender::StreamSender(Session session, Workspace& workspace, const Profile& profile, const LinkCost& link)
    : Sender(session, workspace, profile, link) {
  for (DataSocket& socket : session.sockets) links_.emplace_back(std::move(socket), workspace.threadPool);
}

bool StreamSender::stopDataLinks() noexcept {
  bool quiet = true;
  for (SendLink& dataLink : links_) quiet &= dataLink.abandon();
  return quiet;
}

bool StreamSender::advance() {
  // Start all pieces for other threads at once. Stop after one that is sealed inline, to write it while it is cached.
  bool moved = false;
  while (cutNext()) {
    moved = true;
    if (pieces_[pieces_.size() - 1].ways == 0) break;
  }

  using enum Piece::Stage;
  unsigned busyLinks = 0;  // a bit for each
  bool inOrder = true;     // every earlier record has begun
  for (size_t i = 0; i < pieces_.size(); ++i) {
    Piece& piece = pieces_[i];
    if (piece.stage == kForEngine || piece.stage == kInEngine) moved |= runEngine(piece);
    if (piece.stage == kForSocket && inOrder && !(busyLinks >> piece.dataLink & 1)) {
      piece.trace.start("send");
      links_[piece.dataLink].begin(piece.header, piece.chunk, poolOf(piece.chunk.stagedOnDevice));
      piece.stage = kInSocket;
    }
    if (piece.stage == kInSocket && !write(piece)) busyLinks |= 1U << piece.dataLink;
    inOrder &= piece.stage == kInSocket || piece.stage == kDone;
  }
  return retire() || moved;
}

bool StreamSender::cutNext() {
  if (!current()) return false;
  const Cut cut = chooseCut();
  // Sealing further ahead would only evict data from the cache before it is written.
  if (cut.ways == 0 && pieces_.size() > links_.size()) return false;
  Piece* piece = cutRecord(cut);
  if (!piece) return false;
  piece->dataLink = std::exchange(nextLink_, (nextLink_ + 1) % links_.size());
  return true;
}

bool StreamSender::write(Piece& piece) {
  SendLink& dataLink = links_[piece.dataLink];
  // A receiver may leave as soon as it has everything, so its leaving matters only with bytes still unwritten.
  if (control_->peerLeft() && !dataLink.handedOver()) {
    dataLink.stop();
    if (!dataLink.idle()) throw control_->explain({Error::kRemote, "the peer has left"});
  }
  const bool written = onSocket([&] { return dataLink.pump(); });
  uint64_t total = 0;
  for (const SendLink& each : links_) total += each.bytesMoved();
  control_->setBytesSent(total);
  if (written) {
    piece.trace.end();
    piece.stage = Piece::Stage::kDone;
  }
  return written;
}

}  // namespace hushring
