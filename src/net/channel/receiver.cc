#include "net/channel/receiver.h"

#include "base/counters.h"

namespace hushring {

Receiver::Receiver(Session session, Workspace& workspace, const Profile& profile, const LinkCost& link)
    : Channel(Engine::Operation::kOpen, session, workspace, profile, link) {
  for (DataSocket& socket : session.sockets) links_.emplace_back(std::move(socket), workspace.threadPool);
}

bool Receiver::stopDataLinks() noexcept {
  bool quiet = true;
  for (ReceiveLink& dataLink : links_) quiet &= dataLink.abandon();
  return quiet;
}

// Runs a read, but ignores its error while earlier pieces are pending, so that data from before the failure is
// delivered first. An ended stream fails again on the next read.
template <class Attempt>
bool Receiver::read(size_t piecesBefore, Attempt attempt) {
  try {
    if (onSocket(attempt)) return true;
  } catch (const Error&) {
    if (piecesBefore == 0) throw;
  }
  starved_ = true;
  return false;
}

bool Receiver::advance() {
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
  watchForLoss();
  return retire() || moved;
}

bool Receiver::cutNext() {
  Request* request = current();
  if (!request || blocked_ || busyLinks_ >> currentLink_ & 1) return false;
  ReceiveLink& dataLink = links_[currentLink_];
  if (!record_) {
    if (!read(pieces_.size(), [&] { return dataLink.awaitHeader(); })) return false;
    const Header header = dataLink.takeHeader();
    blocked_ = blockOnWrongTag_ && header.tag != request->tag;
    if (blocked_) return false;
    accept(record_.emplace(header), *request);
  }
  Header& record = *record_;  // NOLINT(bugprone-unchecked-optional-access): set just above
  if (record.newPayloadKey && !keys_.advance()) return false;
  record.newPayloadKey = false;
  if (!request->region->masked && !keys_.fits(std::min(bytesLeft(), record.segments * kSegmentBytes), kMaxRekeyBytes)) {
    throw Error(Error::kRemote, "the peer used a payload key for too long");
  }

  // A record may be taken in several pieces, when staging slots are short.
  const Cut cut = chooseCut();
  Piece* piece = cutPiece(record.segments, cut.ways);
  if (!piece) return false;
  piece->trace.start("receive");
  piece->stage = Piece::Stage::kInSocket;
  piece->dataLink = currentLink_;
  busyLinks_ |= 1U << currentLink_;
  dataLink.begin(request->region->recordKind(), piece->chunk, workspace_.pool);
  record.segments -= piece->chunk.segments();
  if (record.segments == 0) {
    record_.reset();
    currentLink_ = (currentLink_ + 1) % links_.size();
  }
  return true;
}

void Receiver::accept(const Header& header, Request& request) {
  ++records_;
  if (header.kind != request.region->recordKind()) {
    throw Error(Error::kRemote, "the peer sent a record of kind ", static_cast<int>(header.kind), " among its data");
  }
  if (header.tag != request.tag) {
    count(Counter::kAuthFailures);
    throw Error(Error::kAuthentication, "a message has tag ", static_cast<int32_t>(header.tag), " and its receive ",
                static_cast<int32_t>(request.tag), ": it comes from another rank than the expected one");
  }
  if (atMessageStart()) {
    if (header.bytes > std::min(request.bytes, kMaxMessageBytes)) {
      throw Error(Error::kUsage, "a message of ", header.bytes, " bytes is larger than its receive of ", request.bytes,
                  "; the ranks disagree on an operation's size or on NCCL's settings");
    }
    request.bytes = header.bytes;
  }
  const uint64_t most = std::min<uint64_t>(divideRoundingUp<uint64_t>(bytesLeft(), kSegmentBytes), kMaxChunkSegments);
  if (header.bytes != request.bytes || header.segments > most || (header.segments == 0 && most > 0)) {
    throw Error(Error::kRemote, "the peer sent a record that does not fit its message");
  }
}

// While received bytes lie unread, the sender's zero-window probes back off. If an outage then loses our window update,
// no data comes until the next probe or the one after, so watchForLoss must wait that long.
void Receiver::noteProgress(uint64_t received) {
  const auto now = std::chrono::steady_clock::now();
  const auto gap = std::chrono::round<Milliseconds>(now - std::exchange(progressedAt_, now));
  const bool layUnread = control_->peerBytesSent() > std::exchange(lastReceived_, received) && !lastOwed_;
  if (layUnread && gap > control_->timeout() / 2)
    windowProbedBy_ = std::max(windowProbedBy_, now + 3 * backOffAfter(gap));
}

// Keep-alives prove that the peer lives, not that its data gets through. Progress is counted in whole segments and
// verified headers, so that a trickle cannot hold a receive for ever.
void Receiver::watchForLoss() {
  // Only bytes that are due count, or junk on one socket could make up for what is withheld on another.
  uint64_t received = busyLinks_ == 0 ? links_[currentLink_].bytesAhead() : 0;
  for (const ReceiveLink& dataLink : links_) received += dataLink.bytesMoved();
  const uint64_t progress = records_ + received / kSegmentBytes;
  const bool owed = starved_ && (control_->peerBytesSent() > received || control_->peerLeft());
  const bool progressed = std::exchange(lastProgress_, progress) != progress;
  if (progressed) noteProgress(received);
  if (progressed || !owed) return lastOwed_.reset();
  const Milliseconds now = control_->age(), timeout = control_->timeout();
  const std::optional<Milliseconds> before = std::exchange(lastOwed_, now);
  if (!before) loss_ = {};
  // A fabric does not show whether it has had an outage.
  const Milliseconds backOff = control_->overFabric() ? backOffAfter(timeout) : control_->backOff();
  const auto untilProbed = std::chrono::ceil<Milliseconds>(windowProbedBy_ - std::chrono::steady_clock::now());
  if (loss_.outlasts(now - before.value_or(now), timeout + timeout / 8, std::max(backOff, untilProbed))) {
    throw control_->explain(
        {Error::kRemote, "bytes that the peer sent did not arrive within ", describeTimeout(control_->timeout())});
  }
}

}  // namespace hushring
