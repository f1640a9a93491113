#include "net/channel/verbs_receiver.h"

#include "base/counters.h"
#include "base/progress.h"
#include "base/serial.h"

namespace hushring {
namespace {

// The most that is posted for a message whose header has not come: 1 MiB, which is NCCL's slice, and more than a link
// of 400 Gbit/s holds. The rest is posted while that arrives.
constexpr uint64_t kMaxUnannouncedSegments = 2 * kMaxChunkSegments;

}  // namespace

VerbsReceiver::VerbsReceiver(Session session, Workspace& workspace, const Profile& profile, const LinkCost& link)
    : Receiver(session, workspace, profile, link), link_(*session.verbs, *control_) {}

bool VerbsReceiver::stopDataLinks() noexcept {
  const bool quiet = link_->stop();
  for (; !grants_.empty(); grants_.pop()) {
    if (quiet) giveSlots(grants_[0].slots.held(), grants_[0].slots.onDevice);
  }
  return quiet;
}

bool VerbsReceiver::advance() {
  link_->poll();
  starved_ = false;
  // Stop after a piece that is opened inline, so that its slots are posted again before the next is worked on.
  const size_t before = pieces_.size();
  bool stopped = false;
  while (!stopped && cutNext()) stopped = pieces_[pieces_.size() - 1].ways == 0;
  const size_t cut = pieces_.size() - before;
  // Records that arrive together are all load, which only the last one's cut has counted.
  for (size_t i = before; !stopped && i + 1 < pieces_.size(); ++i) {
    const Piece& last = pieces_[pieces_.size() - 1];
    if (pieces_[i].chunk.bytes == last.chunk.bytes && pieces_[i].region.onDevice == last.region.onDevice)
      pieces_[i].ways = last.ways;
  }
  dropReturnedGrants();
  if (!control_->peerLeft()) {
    grantAhead();
    if (headsTaken_ - headsReported_ >= QueuePairs::kWindow / 2 && link_->canSendShort()) sendCredit(0, 0);
  }
  for (size_t i = 0; i < pieces_.size(); ++i) {
    if (pieces_[i].stage != Piece::Stage::kDone) runEngine(pieces_[i]);
  }
  // What arrived before a failure is delivered first.
  if (pieces_.empty() && nextReceive()) onSocket([&] { link_.requireHope(); });
  watchForLoss(received_, starved_);
  const bool retired = retire();
  threadProgress += cut + retired;
  return (retired || stopped) && current();
}

bool VerbsReceiver::cutNext() {
  Request* const request = nextReceive();
  if (!request || pieces_.full() || (!inRecord() && !readHeader(*request)) || !prepareKey(*request)) return false;
  const Piece* const piece = travelsInHead(request->bytes) ? cutFromHead(*request) : cutFromBody(*request);
  if (!piece) return false;
  noteReceived(recordBytes(piece->region.masked, piece->chunk.bytes));
  advanceRecord(*piece);
  return true;
}

bool VerbsReceiver::readHeader(Request& request) {
  const std::optional<ConstBytes> head = link_->peekShort();
  starved_ = !head;
  if (!head || !beginRecord(link_.open(*head), request)) return false;
  noteReceived(kHeaderBytes);
  const bool inHead = travelsInHead(request.bytes);
  if (head->size() != kHeaderBytes + (inHead ? messageBytes(request.region->masked, request.bytes) : 0)) {
    throw VerbsLink::changed();
  }
  if (!inHead) popHead();
  return true;
}

Channel::Piece* VerbsReceiver::cutFromHead(const Request& request) {
  Piece* const piece = cutPiece(recordSegments(), chooseCut().ways);
  if (!piece) return nullptr;
  if (const std::optional<ConstBytes> head = link_->peekShort(); head && request.bytes > 0) {
    uint8_t* const place =
        piece->region.masked ? request.data : workspace_.pool.address(piece->chunk.stagingSlots[0]) + kSlotTagOffset;
    std::ranges::copy(head->subspan(kHeaderBytes), place);
  }
  popHead();
  return piece;
}

Channel::Piece* VerbsReceiver::cutFromBody(const Request& request) {
  dropReturnedGrants();
  const std::optional<size_t> size = link_->peekBody();
  if (!size) {
    // The sender needs every buffer that was planned for this message, so the network has emptied one.
    const bool planned = plannedMessage_ > messageNumber() ||
                         (plannedMessage_ == messageNumber() && plannedSegment_ >= segmentsIn(request.bytes));
    if (planned && grants_.empty()) throw VerbsLink::changed();
    starved_ = !grants_.empty() || pieces_.empty();
    return nullptr;
  }
  requireSerial(messageNumber(), "messages");
  Slots& slots = grants_[0].slots;
  const unsigned segments = std::min(slots.count, recordSegments());
  const bool masked = request.region->masked, underfilled = segments < slots.count;
  if (grants_[0].message != messageNumber() ||
      *size != messageBytes(masked, std::min<uint64_t>(bytesLeft(), segments * kSegmentBytes))) {
    throw VerbsLink::changed();
  }
  giveSlots(slots.held().subspan(segments), slots.onDevice);
  slots.count = segments;
  Piece& piece = addPiece(slots, segments, chooseCut().ways);
  grants_.pop();
  link_->popBody();
  if (masked)
    std::memcpy(piece.chunk.plain, workspace_.pool.address(piece.chunk.stagingSlots[0]) + kSlotTagOffset, *size);
  if (underfilled && !piece.chunk.endsMessage) {
    underfilled_ = messageNumber();
    planFrom(messageNumber());
  }
  return &piece;
}

void VerbsReceiver::popHead() {
  link_->popShort();
  ++headsTaken_;
}

void VerbsReceiver::dropReturnedGrants() {
  for (; !grants_.empty() && link_->peekBody() == 0; link_->popBody(), grants_.pop()) {
    giveSlots(grants_[0].slots.held(), grants_[0].slots.onDevice);
  }
}

void VerbsReceiver::noteReceived(size_t bytes) {
  control_->setBytesSent(received_ += bytes);
  count(Counter::kWireBytesReceived, bytes);
}

void VerbsReceiver::planFrom(uint64_t message) {
  plannedMessage_ = message;
  plannedSegment_ = 0;
  if (message != messageNumber()) return;  // a later one has no grant yet
  plannedSegment_ = segmentNumber();
  for (size_t i = 0; i < grants_.size(); ++i)
    plannedSegment_ += grants_[i].message == message ? grants_[i].slots.count : 0;
}

// Grants follow the order of the messages. A sender that is short of slots cuts smaller records, and so needs more
// grants than were planned. It then returns those of later messages, so none is made until its message has ended.
void VerbsReceiver::grantAhead() {
  if (plannedMessage_ < messageNumber()) planFrom(messageNumber());
  while (const Request* const request = uncut(plannedMessage_ - messageNumber())) {
    const uint64_t segments = travelsInHead(request->bytes) ? 0 : segmentsIn(request->bytes);
    if (plannedSegment_ >= segments) {
      if (underfilled_ == plannedMessage_) return;
      planFrom(plannedMessage_ + 1);
      continue;
    }
    const bool announced = plannedMessage_ == messageNumber() && (inRecord() || !atMessageStart());
    if (grants_.full() || (!announced && plannedSegment_ >= kMaxUnannouncedSegments) || !link_->canSendShort()) return;
    const unsigned wanted =
        std::min(kMaxChunkSegments - plannedSegment_ % kMaxChunkSegments, segments - plannedSegment_);
    const Slots slots = slotsForGrant(*request->region, wanted, announced);
    if (slots.count == 0) return;
    link_->startBody({poolOf(slots.onDevice).address(slots.numbers[0]) + kSlotTagOffset,
                      slots.count * kStagingSlotBytes - kSlotTagOffset});
    grants_.push() = {plannedMessage_, slots};
    plannedSegment_ += slots.count;
    sendCredit(plannedMessage_, slots.count);
  }
}

// A grant may stay unused for as long as its sender is idle. So while no message is arriving, it comes only from the
// first half of a pool. And the connection's reserved slot is granted only when the sender is sure to fill it.
Channel::Slots VerbsReceiver::slotsForGrant(const Region& region, unsigned segments, bool announced) {
  const auto claim = inRecord() || !atMessageStart() ? StagingPool::Claim::kShared : StagingPool::Claim::kSpare;
  const bool lastResort = announced && grants_.empty() && pieces_.empty();
  if (stagesOnDevice(region)) {
    const Slots slots = takeDeviceSlots(segments, claim);
    if (slots.count > 0 || !lastResort) return slots;
  }
  return takeHostSlots(segments, grants_.empty() ? 1 : segments, lastResort ? StagingPool::Claim::kAny : claim);
}

void VerbsReceiver::sendCredit(uint64_t message, unsigned segments) {
  headsReported_ = headsTaken_;
  link_.send(
      {.kind = RecordKind::kCredit, .segments = static_cast<uint16_t>(segments), .tag = headsTaken_, .bytes = message});
}

}  // namespace hushring
