#include "crypto/traffic_key.h"

#include "crypto/primitives.h"

namespace hushring {

KeyRatchet::KeyRatchet(const Secret& root, std::string_view label, Cipher cipher) : cipher_(cipher) {
  hkdfExpand(root, asBytes(label), secret_);
}

TrafficKey KeyRatchet::next() {
  const Secret secret = secret_;
  TrafficKey key{.cipher = cipher_};
  hkdfExpand(secret, asBytes("hushring key"), Bytes(key.material).first(key.key().size()));
  hkdfExpand(secret, asBytes("hushring iv"), key.iv);
  hkdfExpand(secret, asBytes("hushring next"), secret_);
  return key;
}

}  // namespace hushring
