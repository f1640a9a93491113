#include "net/channel/receiver.h"

#include "base/counters.h"

namespace hushring {

Receiver::Receiver(Session& session, Workspace& workspace, const Profile& profile, const LinkCost& link)
    : Channel(Engine::Operation::kOpen, session, workspace, profile, link) {}

bool Receiver::beginRecord(const Header& header, Request& request) {
  blocked_ = blockOnWrongTag_ && header.tag != request.tag;
  if (blocked_) return false;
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
  const uint64_t most = std::min<uint64_t>(segmentsIn(bytesLeft()), kMaxChunkSegments);
  if (header.bytes != request.bytes || header.segments > most || (header.segments == 0 && most > 0)) {
    throw Error(Error::kRemote, "the peer sent a record that does not fit its message");
  }
  record_ = header;
  return inRecord_ = true;
}

bool Receiver::prepareKey(const Request& request) {
  if (record_.newPayloadKey && !keys_.advance()) return false;
  record_.newPayloadKey = false;
  if (!request.region->masked && !keys_.fits(std::min(bytesLeft(), record_.segments * kSegmentBytes), kMaxRekeyBytes)) {
    throw Error(Error::kRemote, "the peer used a payload key for too long");
  }
  return true;
}

bool Receiver::advanceRecord(const Piece& piece) {
  record_.segments -= piece.chunk.segments();
  inRecord_ = record_.segments > 0;
  return !inRecord_;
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
void Receiver::watchForLoss(uint64_t received, bool starved) {
  const uint64_t progress = records_ + received / kSegmentBytes;
  const bool owed = starved && (control_->peerBytesSent() > received || control_->peerLeft());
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
