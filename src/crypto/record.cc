#include "crypto/record.h"

#include "base/counters.h"
#include "base/error.h"

namespace hushring {
namespace {

constexpr uint8_t kNewPayloadKey = 1;
constexpr uint8_t kLastUnderHeaderKey = 2;

}  // namespace

HeaderStream::HeaderStream(KeyRatchet ratchet, uint64_t rekeyBytes, size_t longestText)
    : ratchet_(std::move(ratchet)), rekeyBytes_(rekeyBytes), longestText_(longestText) {
  nextKey();
}

void HeaderStream::nextKey() {
  // Reset the counter last: if a step throws, the old key must not be used with a reset counter.
  const TrafficKey key = ratchet_.next();
  aead_ = key.aead();
  key_ = key;
  counter_ = 0;
}

void HeaderStream::seal(const Header& header, Bytes record) {
  const Bytes text = record.first(record.size() - kTagBytes);
  const bool last = (counter_ + 2) * std::max(text.size(), longestText_) > rekeyBytes_;
  const uint8_t flags = (header.newPayloadKey ? kNewPayloadKey : 0) | (last ? kLastUnderHeaderKey : 0);
  Writer(text)
      .number(static_cast<uint8_t>(header.kind))
      .number(flags)
      .number(header.segments)
      .number(header.tag)
      .number(header.bytes);
  aead_->seal(key_.nonce(counter_++, 0), {}, text, text.data(), &record[text.size()]);
  if (last) nextKey();
}

Header HeaderStream::open(Bytes record) {
  const Bytes text = record.first(record.size() - kTagBytes);
  if (counter_ * text.size() >= kMaxRekeyBytes) throw Error(Error::kRemote, "the peer used a header key for too long");
  if (!aead_->open(key_.nonce(counter_++, 0), {}, text, text.data(), &record[text.size()])) {
    count(Counter::kAuthFailures);
    throw Error(Error::kAuthentication, "a record's header failed authentication: bytes were changed on the way");
  }
  Reader reader(text);
  Header header{.kind = static_cast<RecordKind>(reader.number<uint8_t>())};
  const auto flags = reader.number<uint8_t>();
  header.newPayloadKey = flags & kNewPayloadKey;
  header.segments = reader.number<uint16_t>();
  header.tag = reader.number<uint32_t>();
  header.bytes = reader.number<uint64_t>();
  if (flags & ~(kNewPayloadKey | kLastUnderHeaderKey)) throw Error(Error::kRemote, "a record has unknown flags");
  if (flags & kLastUnderHeaderKey) nextKey();
  return header;
}

}  // namespace hushring
