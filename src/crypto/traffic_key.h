// The keys of one stream, and the ratchet that replaces them.
#pragma once

#include "crypto/aead.h"
#include "crypto/secret.h"

namespace hushring {

// The key and IV of one epoch.
struct TrafficKey {
  Cipher cipher = Cipher::kAes128Gcm;
  Secret material;  // the key is its first 16 or 32 bytes
  SecretBytes<sizeof(Nonce)> iv;

  ConstBytes key() const { return ConstBytes(material).first(keyBytesOf(cipher)); }
  std::unique_ptr<Aead> aead(CipherLibrary library = fastestCipherLibrary()) const {
    return Aead::create(cipher, key(), library);
  }

  Nonce nonce(uint64_t counter, uint32_t position) const {
    Nonce nonce;
    Writer(nonce).number(counter).number(position);
    for (size_t i = 0; i < nonce.size(); ++i) nonce[i] ^= iv[i];
    return nonce;
  }
};

// Hands out a stream's keys in turn. It holds nothing from which an earlier one could be derived.
class KeyRatchet {
 public:
  // `root` is one of Noise's split keys; `label` names the stream.
  KeyRatchet(const Secret& root, std::string_view label, Cipher cipher);

  TrafficKey next();

 private:
  Cipher cipher_;
  Secret secret_;
};

}  // namespace hushring
