// Record headers and the stream of keys that seals them. docs/reference/protocol.md is the specification.
#pragma once

#include <memory>

#include "crypto/segment.h"
#include "crypto/traffic_key.h"

namespace hushring {

inline constexpr size_t kHeaderFieldBytes = 16;
inline constexpr size_t kHeaderBytes = kHeaderFieldBytes + kTagBytes;

// NCCL's own limit. It keeps a segment's index below kLastSegmentBit.
inline constexpr uint64_t kMaxMessageBytes = uint64_t{1} << 40;
// With kMaxRekeyBytes, this keeps a key well inside the bounds of NIST SP 800-38D.
inline constexpr uint64_t kMaxEpochSegments = uint64_t{1} << 32;

enum class RecordKind : uint8_t {
  kJoin = 1,
  kData = 2,
  kKeepAlive = 3,
  kClose = 4,
  kAbort = 5,
  kMasked = 6,
  kCredit = 7
};

struct Header {
  RecordKind kind{};
  bool newPayloadKey = false;  // kData: the next epoch begins with this record
  uint16_t segments = 0;       // kData: how many follow
  uint32_t tag = 0;            // kData: NCCL's tag
  uint64_t bytes = 0;          // kData: the whole message's; on the control socket: those written to data sockets
};

// The headers that go one way on one socket. Each takes the next nonce, so none can be dropped, repeated or moved.
class HeaderStream {
 public:
  // Where records differ in size, each counts as `longestText` bytes towards `rekeyBytes`.
  HeaderStream(KeyRatchet ratchet, uint64_t rekeyBytes, size_t longestText = 0);

  // A record is the header's fields, any text that the caller has put after them, and a tag. Both work in place.
  void seal(const Header& header, Bytes record);
  [[nodiscard]] Header open(Bytes record);

 private:
  void nextKey();

  KeyRatchet ratchet_;
  uint64_t rekeyBytes_;
  size_t longestText_;
  TrafficKey key_;
  std::unique_ptr<Aead> aead_;
  uint64_t counter_ = 0;
};

}  // namespace hushring
