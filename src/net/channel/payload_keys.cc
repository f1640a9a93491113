#include "net/channel/payload_keys.h"

#include "base/counters.h"
#include "crypto/record.h"

namespace hushring {

void PayloadKeys::Epoch::clear() noexcept {
  key.material.fill(0);
  key.iv.fill(0);
  onHost.reset();
  onDevice.reset();
  bytes = segments = 0;
}

PayloadKeys::PayloadKeys(KeyRatchet ratchet) : ratchet_(std::move(ratchet)) { epochs_[0].key = ratchet_.next(); }

bool PayloadKeys::fits(uint64_t bytes, uint64_t limit) const {
  const Epoch& epoch = epochs_[current_];
  return epoch.bytes + bytes <= limit &&
         epoch.segments + divideRoundingUp<uint64_t>(bytes, kSegmentBytes) <= kMaxEpochSegments;
}

bool PayloadKeys::advance() {
  Epoch &ending = epochs_[current_], &next = epochs_[current_ ^ 1];
  if (next.users > 0) return false;
  next.key = ratchet_.next();
  current_ ^= 1;
  if (ending.users == 0) ending.clear();
  count(Counter::kRekeys);
  return true;
}

PayloadKeys::Epoch& PayloadKeys::use(uint64_t bytes) {
  Epoch& epoch = epochs_[current_];
  epoch.bytes += bytes;
  epoch.segments += divideRoundingUp<uint64_t>(bytes, kSegmentBytes);
  ++epoch.users;
  return epoch;
}

void PayloadKeys::release(Epoch& epoch) noexcept {
  if (--epoch.users == 0 && &epoch != &epochs_[current_]) epoch.clear();
}

}  // namespace hushring
