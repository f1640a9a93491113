#include "net/channel/verbs_sender.h"

#include "base/counters.h"
#include "base/progress.h"

namespace hushring {

VerbsSender::VerbsSender(Session session, Workspace& workspace, const Profile& profile, const LinkCost& link)
    : Sender(session, workspace, profile, link), link_(*session.verbs, *control_) {}

bool VerbsSender::advance() {
  link_->poll();
  takeCredits();
  for (; link_->peekBody(); link_->popBody()) ++bodiesAcknowledged_;

  // Start all pieces for other threads at once. Stop after one that is sealed inline, so that it leaves meanwhile.
  bool cut = false, stopped = false;
  while (!stopped && cutNext()) {
    cut = true;
    stopped = pieces_[pieces_.size() - 1].ways == 0;
  }

  using enum Piece::Stage;
  // A receiver that has left acknowledges nothing again, but its last word says how much it got.
  const auto confirmed = [&] { return control_->peerLeft() && control_->peerBytesSent() == bytesSent_; };
  bool inOrder = true, needsFabric = false;  // the first: every earlier record is wholly with the NIC
  for (size_t i = 0; i < pieces_.size(); ++i) {
    Piece& piece = pieces_[i];
    if (piece.stage == kForEngine || piece.stage == kInEngine) runEngine(piece);
    if (piece.stage == kForSocket && inOrder && transmit(piece)) piece.stage = kInSocket;
    if (piece.stage == kInSocket &&
        ((link_->shortsAcknowledged() >= piece.heads && bodiesAcknowledged_ >= piece.bodies) || confirmed())) {
      piece.trace.end();
      piece.stage = kDone;
    }
    needsFabric |= piece.stage == kForSocket || piece.stage == kInSocket;
    inOrder &= piece.stage == kInSocket || piece.stage == kDone;
  }
  // A buffer cannot be taken back, so the receiver gets those that it posted in vain by an empty message.
  while (canUseGrant() && grants_[0].message < messagesSent_) useGrant({});

  const bool retired = retire();
  if (cut || retired) {
    ++threadProgress;
  } else if (needsFabric) {
    onSocket([&] { link_.requireHope(); });
  }
  return (retired || stopped) && current();
}

void VerbsSender::takeCredits() {
  while (const std::optional<ConstBytes> message = link_->peekShort()) {
    if (message->size() != kHeaderBytes) throw VerbsLink::changed();
    const Header credit = link_.open(*message);
    link_->popShort();
    const auto sent = static_cast<uint32_t>(headsSent_);
    if (credit.kind != RecordKind::kCredit || sent - credit.tag > sent - headsTaken_ ||
        credit.segments > kMaxChunkSegments || (credit.segments > 0 && grants_.full())) {
      throw Error(Error::kRemote, "the peer sent a credit that does not fit the connection");
    }
    headsTaken_ = credit.tag;
    if (credit.segments > 0) grants_.push() = {credit.bytes, credit.segments};
  }
}

// Records end where the receiver expects them to, so that each fills the buffer that was posted for it.
bool VerbsSender::cutNext() {
  if (!current()) return false;
  const unsigned ways = chooseCut().ways;
  if (ways == 0 && pieces_.size() >= QueuePairs::kWindow) return false;
  return cutRecord({static_cast<unsigned>(kMaxChunkSegments - segmentNumber() % kMaxChunkSegments), ways});
}

void VerbsSender::useGrant(Bytes body) {
  link_->startBody(body);
  grants_.pop();
  ++bodiesSent_;
}

// Returns whether the whole record is with the NIC.
bool VerbsSender::transmit(Piece& piece) {
  const Chunk& chunk = piece.chunk;
  const bool masked = piece.region.masked, inHead = travelsInHead(piece.header.bytes);
  // So many segments from this one on, as a message. They are in adjacent slots.
  const auto staged = [&](unsigned first, unsigned segments) -> Bytes {
    if (segments == 0) return {};
    const size_t text = std::min(chunk.bytes - first * kSegmentBytes, segments * kSegmentBytes);
    uint8_t* const start = poolOf(chunk.stagedOnDevice).address(chunk.stagingSlots[0]) + kSlotTagOffset;
    return {start + first * (masked ? kSegmentBytes : kStagingSlotBytes), messageBytes(masked, text)};
  };
  const unsigned segments = chunk.segments();

  if (step_ == Step::kNew) {
    piece.trace.start("send");
    if (masked && segments > 0) std::memcpy(staged(0, segments).data(), chunk.plain, chunk.bytes);
    // A masked record may have lain across the gaps between these slots.
    for (unsigned i = 1; !masked && !chunk.stagedOnDevice && i < segments; ++i) {
      std::memset(workspace_.pool.address(chunk.stagingSlots[i]), 0, kSlotTagOffset);
    }
    // It counts before it has a credit, so that the receiver notices if that was swallowed.
    const size_t bytes = kHeaderBytes + recordBytes(masked, chunk.bytes);
    control_->setBytesSent(bytesSent_ += bytes);
    count(Counter::kWireBytesSent, bytes);
    step_ = Step::kCounted;
  }
  if (step_ == Step::kCounted) {
    if (static_cast<uint32_t>(headsSent_) - headsTaken_ >= QueuePairs::kWindow || !link_->canSendShort()) return false;
    link_.send(piece.header, inHead ? staged(0, segments) : Bytes());
    piece.heads = ++headsSent_;
    segmentsSent_ = inHead ? segments : 0;
    step_ = Step::kAnnounced;
  }
  while (segmentsSent_ < segments) {
    if (!canUseGrant()) return false;
    // A buffer for another message may be in memory that this one's engine cannot reach, so it goes back empty.
    const Grant& grant = grants_[0];
    const unsigned fitting = grant.message == chunk.message ? std::min(grant.segments, segments - segmentsSent_) : 0;
    useGrant(staged(segmentsSent_, fitting));
    segmentsSent_ += fitting;
  }
  piece.bodies = inHead ? 0 : bodiesSent_;
  messagesSent_ = chunk.message + chunk.endsMessage;
  step_ = Step::kNew;
  return true;
}

}  // namespace hushring
