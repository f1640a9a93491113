#include "coll/aggregator/protocol.h"

#include <algorithm>

#include "base/counters.h"
#include "base/error.h"

namespace hushring::aggregator {
namespace {

HeaderStream headersFrom(bool initiator, const NoiseKeys& keys) {
  return {KeyRatchet(initiator ? keys.fromInitiator : keys.fromResponder, "hushring frames", Cipher::kAes256Gcm),
          kMaxRekeyBytes};
}

}  // namespace

// The well-known key is 32 bytes of 0xFF.
JobKey admissionKey(const std::string& path) {
  return path.empty() ? JobKey::parse(asBytes(concat(std::string(42, '/'), "8=")), "the public key")
                      : JobKey::read(path);
}

NoiseHandshake handshake(Role role, const JobKey& key) {
  return Binding{.purpose = Binding::Purpose::kAggregator}.handshake(role, key, kListener);
}

JoinRequest::Encoded JoinRequest::encode() const {
  Encoded bytes{};
  Writer(bytes).bytes(team).number(members).number(member).number(static_cast<uint32_t>(timeout.count()));
  return bytes;
}

JoinRequest JoinRequest::decode(const Encoded& bytes) {
  Reader reader(bytes);
  JoinRequest request;
  reader.bytes(request.team);
  request.members = reader.number<uint32_t>();
  request.member = reader.number<uint32_t>();
  request.timeout = std::chrono::milliseconds(reader.number<uint32_t>());
  if (request.member >= request.members || request.members > kMaxMembers || request.timeout.count() < 100) {
    throw Error(Error::kRemote, "the application is for member ", request.member, " of ", request.members,
                " and a time-out of ", request.timeout.count(), " ms; the limits are ", kMaxMembers,
                " members and at least 100");
  }
  return request;
}

Header frameOfCodewords(DataType type, ReduceOp op, uint32_t tag, size_t bytes) {
  const auto combination = static_cast<uint16_t>(static_cast<unsigned>(type) << 8 | static_cast<unsigned>(op));
  return {.kind = RecordKind::kMasked, .segments = combination, .tag = tag, .bytes = bytes};
}

Arithmetic combinationOf(const Header& frame) {
  if (frame.kind != RecordKind::kMasked || frame.bytes == 0) throw Error(Error::kRemote, "a frame holds no codewords");
  Arithmetic combination{.kind = Arithmetic::Kind::kCombine,
                         .type = static_cast<DataType>(frame.segments >> 8),
                         .op = static_cast<ReduceOp>(frame.segments & 0xFF)};
  combination.check();
  if (frame.bytes % sizeOf(combination.type) != 0) throw Error(Error::kRemote, "a frame ends within a codeword");
  combination.bytes = frame.bytes;
  return combination;
}

FrameSocket::FrameSocket(std::unique_ptr<Socket> socket, const NoiseKeys& keys, Role role)
    : socket_(std::move(socket)),
      out_(headersFrom(role == Role::kInitiator, keys)),
      in_(headersFrom(role != Role::kInitiator, keys)) {}

void FrameSocket::send(const Header& header, const uint8_t* body) {
  out_.seal(header, sealed_);
  outgoing_ = {{{sealed_.data(), sealed_.size()}, {const_cast<uint8_t*>(body), header.bytes}}};
}

bool FrameSocket::flush() {
  if (!sending()) return true;
  size_t written = socket_->write(outgoing_);
  count(Counter::kWireBytesSent, written);
  for (iovec& part : outgoing_) {
    const size_t gone = std::min(written, part.iov_len);
    part = {static_cast<uint8_t*>(part.iov_base) + gone, part.iov_len - gone};
    written -= gone;
  }
  return !sending();
}

void FrameSocket::sendAbort(std::string_view reason) noexcept {
  try {
    if (!flush()) return;
    send({.kind = RecordKind::kAbort, .bytes = std::min(reason.size(), kMaxReasonBytes)}, asBytes(reason).data());
    flush();
  } catch (...) {
    return;  // the peer has gone already
  }
}

size_t FrameSocket::read(Bytes into) {
  broken_ = true;  // unless the read returns
  const size_t bytes = into.empty() ? 0 : socket_->read(into);
  broken_ = false;
  count(Counter::kWireBytesReceived, bytes);
  return bytes;
}

const Header* FrameSocket::arriving() {
  if (header_) return &*header_;
  received_ += read(Bytes(unopened_).subspan(received_));
  if (received_ < kHeaderBytes) return nullptr;
  received_ = 0;
  const Header header = in_.open(unopened_);
  const size_t most = header.kind == RecordKind::kMasked  ? kFrameBytes
                      : header.kind == RecordKind::kAbort ? kMaxReasonBytes
                                                          : 0;
  if (header.bytes > most)
    throw Error(Error::kRemote, "a frame has ", header.bytes, " bytes, over its limit of ", most);
  return &header_.emplace(header);
}

bool FrameSocket::receive(uint8_t* body) {
  if (!header_) return false;
  const Bytes whole(body, header_->bytes);
  received_ += read(whole.subspan(received_));
  if (received_ < whole.size()) return false;
  header_.reset();
  ++framesReceived_;
  received_ = 0;
  return true;
}

}  // namespace hushring::aggregator
