// A guarded connection's stream of records. docs/reference/protocol.md is the specification.
#pragma once

#include "crypto/record.h"

namespace hushring::guard {

// A sealed header gives the length, and a second record of the same stream then holds the payload.
inline constexpr size_t kPayloadOffset = kHeaderBytes + kHeaderFieldBytes;
inline constexpr size_t kPayloadOverhead = kPayloadOffset + kTagBytes;
inline constexpr size_t kMaxPayloadBytes = kMinRekeyBytes - kHeaderFieldBytes;

class RecordWriter {
 public:
  RecordWriter(const Secret& root, uint64_t rekeyBytes);

  // In place. `records` is kPayloadOverhead longer than the payload, which is at kPayloadOffset.
  void sealPayload(Bytes records);
  // kJoin, kClose or kAbort, into kHeaderBytes.
  void sealBare(RecordKind kind, Bytes record);

 private:
  HeaderStream stream_;
};

// After an error, or a kClose or kAbort, it must not be used.
class RecordReader {
 public:
  explicit RecordReader(const Secret& root);

  void openJoin(Bytes record);

  struct Opened {
    RecordKind kind;  // kData, kClose or kAbort
    Bytes payload;    // within the record, and empty for a header
  };
  size_t nextBytes() const { return kHeaderBytes + announced_; }
  // In place. `record` has nextBytes().
  Opened open(Bytes record);

 private:
  HeaderStream stream_;
  size_t announced_ = 0;
};

struct Streams {
  RecordWriter out;
  RecordReader in;
};

}  // namespace hushring::guard
