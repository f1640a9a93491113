#include "guard/core/records.h"

#include <utility>

#include "base/error.h"

namespace hushring::guard {
namespace {

// One cipher whatever HUSHRING_CIPHER says, so that a launcher and its ranks have nothing to agree on.
HeaderStream streamOf(const Secret& root, uint64_t rekeyBytes) {
  return {KeyRatchet(root, "hushring guard", Cipher::kAes256Gcm), rekeyBytes, kHeaderFieldBytes + kMaxPayloadBytes};
}

}  // namespace

RecordWriter::RecordWriter(const Secret& root, uint64_t rekeyBytes) : stream_(streamOf(root, rekeyBytes)) {}

void RecordWriter::sealPayload(Bytes records) {
  const Header header = {.kind = RecordKind::kData, .bytes = records.size() - kPayloadOverhead};
  stream_.seal(header, records.first(kHeaderBytes));
  stream_.seal(header, records.subspan(kHeaderBytes));
}

void RecordWriter::sealBare(RecordKind kind, Bytes record) { stream_.seal({.kind = kind}, record); }

RecordReader::RecordReader(const Secret& root) : stream_(streamOf(root, kMaxRekeyBytes)) {}

void RecordReader::openJoin(Bytes record) {
  if (stream_.open(record).kind != RecordKind::kJoin) throw Error(Error::kRemote, "the first record is not a Join");
}

RecordReader::Opened RecordReader::open(Bytes record) {
  const Header header = stream_.open(record);
  if (const size_t announced = std::exchange(announced_, 0)) {
    if (header.kind != RecordKind::kData || header.bytes != announced) {
      throw Error(Error::kRemote, "a payload's record differs from its header");
    }
    return {header.kind, record.subspan(kHeaderFieldBytes, announced)};
  }
  if (header.kind == RecordKind::kClose || header.kind == RecordKind::kAbort) return {header.kind};
  if (header.kind != RecordKind::kData || header.bytes == 0 || header.bytes > kMaxPayloadBytes) {
    throw Error(Error::kRemote, "a record is of kind ", +static_cast<uint8_t>(header.kind), " and announces ",
                header.bytes, " bytes; payloads have 1 to ", kMaxPayloadBytes);
  }
  announced_ = header.bytes;
  return {header.kind};
}

}  // namespace hushring::guard
