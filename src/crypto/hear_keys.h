// The keys that a group of contributors shares.
#pragma once

#include "crypto/traffic_key.h"

namespace hushring::hear {

// The keys of one epoch. Their IVs are not used.
struct Keys {
  TrafficKey mask, hash;
};

// Hands out a group's keys, epoch after epoch. All slices of an operation need not have the same epoch, but every
// contributor must use the same one for the same slice.
class KeySequence {
 public:
  KeySequence(const Secret& groupKey, Cipher cipher)
      : mask_(groupKey, "hushring hear mask", aesFor(cipher)), hash_(groupKey, "hushring hear hash", aesFor(cipher)) {}

  Keys next() { return {mask_.next(), hash_.next()}; }

 private:
  // Masks are AES-CTR whatever seals the records, with a key of the same size.
  static Cipher aesFor(Cipher cipher) { return keyBytesOf(cipher) == 16 ? Cipher::kAes128Gcm : Cipher::kAes256Gcm; }

  KeyRatchet mask_, hash_;
};

}  // namespace hushring::hear
