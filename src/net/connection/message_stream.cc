#include "net/connection/message_stream.h"

#include <algorithm>

namespace hushring {
namespace {

using namespace std::chrono_literals;

// A head begins with the number of the stream's bytes in its body.
constexpr size_t kPrefixBytes = sizeof(uint32_t);
constexpr size_t kSealedBytes = kTagBytes + kSegmentBytes, kGapBytes = kStagingSlotBytes - kSealedBytes;

// The offset in a body of the stream's byte number `byte`, allowing for the gaps between staging slots.
constexpr size_t placeOf(size_t byte) { return byte + byte / kSealedBytes * kGapBytes; }
constexpr size_t bodySize(size_t streamBytes) { return placeOf(streamBytes - 1) + 1; }
static_assert(bodySize(kMaxChunkSegments * kSealedBytes) == FabricSocket::kMaxBodyBytes);

template <class Visit>
void eachGap(Bytes body, Visit visit) {
  for (size_t at = kSealedBytes; at < body.size(); at += kStagingSlotBytes) visit(body.subspan(at, kGapBytes));
}

// Walks through a list of parts.
class PartCursor {
 public:
  explicit PartCursor(std::span<const iovec> parts) : parts_(parts) {}

  // The next piece of memory, of at most this size. It is empty at the end.
  Bytes take(size_t most) {
    for (; !parts_.empty() && used_ == parts_[0].iov_len; used_ = 0) parts_ = parts_.subspan(1);
    if (parts_.empty()) return {};
    const Bytes piece(static_cast<uint8_t*>(parts_[0].iov_base) + used_, std::min(most, parts_[0].iov_len - used_));
    used_ += piece.size();
    return piece;
  }

  // Pairs its pieces with the stream's bytes from `first` to `end` in a body or head, and returns how far it got.
  template <class Copy>
  size_t pair(Bytes message, size_t first, size_t end, Copy copy) {
    while (first < end) {
      const Bytes piece = take(std::min(end - first, kSealedBytes - first % kSealedBytes));
      if (piece.empty()) break;
      copy(piece, &message[placeOf(first)]);
      first += piece.size();
    }
    return first;
  }

 private:
  std::span<const iovec> parts_;
  size_t used_ = 0;
};

void gather(Bytes piece, uint8_t* place) { std::memcpy(place, piece.data(), piece.size()); }
void scatter(Bytes piece, const uint8_t* place) { std::memcpy(piece.data(), place, piece.size()); }

Error malformed() { return {Error::kAuthentication, "a message failed authentication: its framing was changed"}; }

}  // namespace

MessageStream::MessageStream(std::unique_ptr<FabricSocket> fabricSocket, const Control& control)
    : fabricSocket_(std::move(fabricSocket)),
      control_(control),
      headBuffer_(fabricSocket_->allocate(FabricSocket::kMaxHeadBytes)) {}

void MessageStream::attach(Bytes staging) {
  fabricSocket_->admit(staging);
  staging_ = staging;
}

void MessageStream::attachDevice(const DeviceStaging& staging) {
  fabricSocket_->admitDevice(staging);
  deviceStaging_ = staging.memory;
}

bool MessageStream::onDevice(const void* address) const {
  return liesIn({static_cast<const uint8_t*>(address), 1}, deviceStaging_);
}

bool MessageStream::setUp() {
  if (!fabricSocket_->needsSetUp()) return true;
  spare();
  if (!fabricSocket_->setUp()) {
    wait();
    return false;
  }
  sincePeerLeft_.reset();
  return true;
}

bool MessageStream::start(FabricSocket::Part part, Bytes buffer) {
  if (stages_[part] == Stage::kWanted && fabricSocket_->start(part, buffer)) stages_[part] = Stage::kStarted;
  return stages_[part] != Stage::kWanted;
}

// Empty unless the parts, after `skip` bytes, are adjacent staging slots that hold the whole body.
Bytes MessageStream::bodyInStaging(std::span<const iovec> parts, size_t skip) const {
  PartCursor cursor(parts);
  if (cursor.take(skip).size() != skip) return {};
  uint8_t* const first = PartCursor(cursor).take(1).data();
  if (!first) return {};
  const Bytes body(first, bodySize(bodyBytes_));
  const Bytes staging = onDevice(first) ? deviceStaging_ : staging_;
  if (!liesIn(body, staging) || (first - staging.data()) % kStagingSlotBytes != kSlotTagOffset) return {};
  bool inPlace = true;
  const auto compare = [&](Bytes piece, const uint8_t* place) { inPlace &= piece.data() == place; };
  return cursor.pair(body, 0, bodyBytes_, compare) == bodyBytes_ && inPlace ? body : Bytes();
}

// A bounce buffer, for masked records and for a receiver that is short of staging slots.
Bytes MessageStream::spare() {
  if (spare_.empty()) spare_ = fabricSocket_->allocate(FabricSocket::kMaxBodyBytes);
  return spare_;
}

Bytes MessageStream::bodyInSpare() { return spare().first(bodySize(bodyBytes_)); }

// Reports that no bytes moved, or throws once the peer has left and a grace period for its last messages is over. The
// period counts only time spent polling, and not time in which the fabric may be backing off after an outage.
size_t MessageStream::wait() {
  if (!control_.peerLeft() || control_.backOff() > 0ms) return 0;
  if (!sincePeerLeft_) sincePeerLeft_.emplace(graceFor(control_.timeout()), 10ms);
  if (sincePeerLeft_->expired()) throw Error(Error::kRemote, "the stream ended");
  return 0;
}

void MessageStream::compose(std::span<const iovec> parts) {
  size_t total = 0;
  for (const iovec& part : parts) total += part.iov_len;
  const size_t inHead = total <= FabricSocket::kMaxHeadBytes - kPrefixBytes ? total : kHeaderBytes;
  bodyBytes_ = total - inHead;
  if (bodyBytes_ > kMaxChunkSegments * kSealedBytes) throw Error(Error::kInternal, "a record is too long");

  PartCursor cursor(parts);
  head_ = headBuffer_.first(kPrefixBytes + inHead);
  Writer(head_).number(static_cast<uint32_t>(bodyBytes_));
  cursor.pair(head_.subspan(kPrefixBytes), 0, inHead, gather);
  if (bodyBytes_ > 0) {
    body_ = bodyInStaging(parts, inHead);
    if (body_.empty()) cursor.pair(body_ = bodyInSpare(), 0, bodyBytes_, gather);
    // They hold other connections' headers. On the device only what a NIC has brought can be there.
    if (!onDevice(body_.data())) eachGap(body_, [](Bytes gap) { std::ranges::fill(gap, 0); });
  }
  stages_ = {Stage::kWanted, bodyBytes_ > 0 ? Stage::kWanted : Stage::kIdle};
  held_ = total;
}

size_t MessageStream::write(std::span<const iovec> parts) {
  if (held_ == 0) compose(parts);
  if (!start(FabricSocket::kHead, head_)) return wait();
  start(FabricSocket::kBody, body_);
  for (const FabricSocket::Part part : {FabricSocket::kHead, FabricSocket::kBody}) {
    if (stages_[part] == Stage::kStarted && fabricSocket_->finish(part)) stages_[part] = Stage::kIdle;
    if (stages_[part] != Stage::kIdle) return wait();
  }
  sincePeerLeft_.reset();
  return std::exchange(held_, 0);
}

// Errors are sticky, because the receiver reads again after one while it delivers earlier messages.
size_t MessageStream::read(std::span<const iovec> parts) {
  if (error_) throw Error(*error_);
  try {
    return readSome(parts);
  } catch (const Error& error) {
    error_ = error;
    throw;
  }
}

size_t MessageStream::readSome(std::span<const iovec> parts) {
  if (head_.empty() && bodyRead_ == bodyBytes_ && !takeHead()) return wait();
  size_t moved = 0;
  if (!head_.empty()) {
    if (onDevice(parts[0].iov_base)) throw malformed();  // which only a body is meant for
    moved = PartCursor(parts).pair(head_, 0, head_.size(), scatter);
    head_ = head_.subspan(moved);
    if (head_.empty() && bodyBytes_ == 0 && fabricSocket_->receivesAhead()) askForNextHead();
  } else if (takeBody(parts)) {
    const size_t before = bodyRead_;
    const bool spared = body_.data() == spare_.data();
    bodyRead_ = spared ? PartCursor(parts).pair(body_, before, bodyBytes_, scatter) : bodyBytes_;
    moved = bodyRead_ - before;
  } else {
    return wait();
  }
  sincePeerLeft_.reset();
  return moved;
}

bool MessageStream::takeHead() {
  if (stages_[FabricSocket::kHead] != Stage::kStarted) askForNextHead();
  if (laterError_) throw Error(*laterError_);
  if (stages_[FabricSocket::kHead] != Stage::kStarted) return false;
  const std::optional<size_t> size = fabricSocket_->finish(FabricSocket::kHead);
  if (!size) return false;
  stages_[FabricSocket::kHead] = Stage::kIdle;
  if (*size < kPrefixBytes + kHeaderBytes || *size > headBuffer_.size()) throw malformed();
  const size_t announced = Reader(headBuffer_).number<uint32_t>();
  head_ = headBuffer_.subspan(kPrefixBytes, *size - kPrefixBytes);
  if (announced > kMaxChunkSegments * kSealedBytes || (announced > 0 && head_.size() != kHeaderBytes)) {
    throw malformed();
  }
  bodyBytes_ = announced;
  bodyRead_ = 0;
  body_ = {};
  return true;
}

bool MessageStream::takeBody(std::span<const iovec> parts) {
  Stage& stage = stages_[FabricSocket::kBody];
  if (body_.empty()) {
    body_ = bodyInStaging(parts, 0);
    if (body_.empty() && onDevice(parts[0].iov_base)) throw malformed();
    if (body_.empty()) body_ = bodyInSpare();
    stage = Stage::kWanted;
  }
  if (stage == Stage::kIdle) return true;
  if (!start(FabricSocket::kBody, body_)) return false;
  if (fabricSocket_->receivesAhead()) askForNextHead();
  const std::optional<size_t> size = fabricSocket_->finish(FabricSocket::kBody);
  if (!size) return false;
  stage = Stage::kIdle;
  bool intact = *size == body_.size();
  if (!onDevice(body_.data())) eachGap(body_, [&](Bytes gap) { intact &= std::ranges::count(gap, 0) == kGapBytes; });
  if (!intact) throw malformed();
  return true;
}

// Posts the receive for the next head, early if possible, since some fabrics send only to a posted receive. An error is
// deferred, so that what has already arrived is still delivered.
void MessageStream::askForNextHead() noexcept {
  if (laterError_) return;
  try {
    if (stages_[FabricSocket::kHead] == Stage::kIdle) stages_[FabricSocket::kHead] = Stage::kWanted;
    start(FabricSocket::kHead, headBuffer_);
  } catch (...) {
    laterError_ = currentError();
  }
}

}  // namespace hushring
