#include "net/channel/data_link.h"

#include "base/counters.h"

namespace hushring {
namespace {

// Below this the copy is quicker than the hand-off.
constexpr size_t kHandOffBytes = 96 << 10;

}  // namespace

bool DataLink::pump() {
  if (!finished()) return false;
  if (error_) std::rethrow_exception(error_);
  if (missing_ >= kHandOffBytes && threadPool_.helpers() > 0 && socket_.stream->copies()) {
    settledBytes_ = bytesMoved_;
    if (!blocked_ || ready()) threadPool_.submitUrgent(*this);  // a peer that is late must not keep a helper spinning
    return false;
  }
  if (missing_ > 0) step();
  settledBytes_ = bytesMoved_ + socket_.stream->held();
  return missing_ == 0;
}

void DataLink::runPart(unsigned) noexcept {
  try {
    while (missing_ > 0 && step()) continue;
    blocked_ = missing_ > 0;
  } catch (...) {
    error_ = std::current_exception();
  }
}

void DataLink::clear() { first_ = count_ = missing_ = 0; }

void DataLink::add(uint8_t* bytes, size_t count) {
  parts_[count_++] = {bytes, count};
  missing_ += count;
}

void DataLink::add(RecordKind kind, const Chunk& chunk, const StagingPool& pool) {
  if (kind == RecordKind::kMasked && chunk.bytes > 0) return add(chunk.plain, chunk.bytes);
  for (uint32_t i = 0; i < chunk.segments(); ++i) {
    add(pool.address(chunk.stagingSlots[i]) + kSlotTagOffset, kTagBytes + chunk.segmentBytes(i));
  }
}

void DataLink::skip(size_t bytes) {
  missing_ -= bytes;
  while (bytes > 0) {
    iovec& part = parts_[first_];
    const size_t dropped = std::min(bytes, part.iov_len);
    part = {static_cast<uint8_t*>(part.iov_base) + dropped, part.iov_len - dropped};
    if (part.iov_len == 0) ++first_;
    bytes -= dropped;
  }
}

void SendLink::begin(const Header& header, const Chunk& chunk, const StagingPool& pool) {
  clear();
  // The header fits in front of the first tag, so a small record is one piece of memory.
  static_assert(kHeaderBytes <= kSlotTagOffset);
  const bool inFront = chunk.bytes > 0 && header.kind != RecordKind::kMasked && !chunk.stagedOnDevice;
  uint8_t* const place = inFront ? pool.address(chunk.stagingSlots[0]) + kSlotTagOffset - kHeaderBytes : header_.data();
  std::array<uint8_t, kHeaderBytes> sealed;
  socket_.headers.seal(header, sealed);
  std::ranges::copy(sealed, place);
  if (!inFront) add(place + kHeaderBytes, 0);
  add(header.kind, chunk, pool);
  parts_[0] = {place, kHeaderBytes + parts_[0].iov_len};
  missing_ += kHeaderBytes;
}

bool SendLink::step() {
  const size_t written = socket_.stream->write(remaining());
  if (written == 0) return false;
  skip(written);
  bytesMoved_ += written;
  count(Counter::kWireBytesSent, written);
  return true;
}

bool ReceiveLink::awaitHeader() {
  if (const size_t held = bytesAhead(); held < kHeaderBytes) {
    if (aheadBegin_ > 0) std::memmove(ahead_.data(), ahead_.data() + aheadBegin_, held);
    aheadBegin_ = 0;
    aheadEnd_ = held;
    clear();
    step();
  }
  return bytesAhead() >= kHeaderBytes;
}

Header ReceiveLink::takeHeader() {
  const Bytes header = Bytes(ahead_).subspan(aheadBegin_, kHeaderBytes);
  aheadBegin_ += kHeaderBytes;
  settledBytes_ = bytesMoved_ += kHeaderBytes;
  return socket_.headers.open(header);
}

void ReceiveLink::begin(RecordKind kind, const Chunk& chunk, const StagingPool& pool) {
  clear();
  add(kind, chunk, pool);
  while (missing_ > 0 && aheadBegin_ < aheadEnd_) {
    const size_t bytes = std::min(parts_[first_].iov_len, bytesAhead());
    std::memcpy(parts_[first_].iov_base, &ahead_[aheadBegin_], bytes);
    aheadBegin_ += bytes;
    bytesMoved_ += bytes;
    skip(bytes);
  }
  if (aheadBegin_ == aheadEnd_) aheadBegin_ = aheadEnd_ = 0;
}

bool ReceiveLink::step() {
  parts_[count_] = {ahead_.data() + aheadEnd_, ahead_.size() - aheadEnd_};
  const size_t read = socket_.stream->read(std::span(parts_).subspan(first_, count_ + 1 - first_));
  if (read == 0) return false;
  const size_t wanted = std::min(read, missing_);
  skip(wanted);
  aheadEnd_ += read - wanted;
  bytesMoved_ += wanted;
  count(Counter::kWireBytesReceived, read);
  return true;
}

}  // namespace hushring
