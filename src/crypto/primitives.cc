#include "crypto/primitives.h"

#include <gcrypt.h>

#include <algorithm>
#include <vector>

#include "base/error.h"

namespace hushring {
namespace {

// With GCRY_MD_FLAG_HMAC the first part is the key.
void hashParts(unsigned flags, std::initializer_list<ConstBytes> parts, uint8_t* digest) {
  requireGcrypt();
  static uint8_t nothing;
  std::vector<gcry_buffer_t> buffers;
  for (const ConstBytes part : parts) {
    buffers.push_back({.len = part.size(), .data = part.empty() ? &nothing : const_cast<uint8_t*>(part.data())});
  }
  checkGcrypt(gcry_md_hash_buffers(GCRY_MD_SHA256, flags, digest, buffers.data(), buffers.size()), "SHA-256");
}

void multiply(uint8_t* result, const Secret& scalar, const uint8_t* point) {
  requireGcrypt();
  if (gcry_fips_mode_active()) {
    throw Error(Error::kSystem, "libgcrypt is in FIPS mode, which refuses the X25519 that the handshake needs");
  }
  checkGcrypt(gcry_ecc_mul_point(GCRY_ECC_CURVE25519, result, scalar.data(), point), "X25519");
}

}  // namespace

void requireGcrypt() {
  static const bool recent = gcry_check_version("1.9.0") != nullptr;
  if (!recent) throw Error(Error::kSystem, "libgcrypt ", gcry_check_version(nullptr), " is too old: 1.9 is needed");
}

void checkGcrypt(unsigned status, const char* what) {
  if (status != 0) throw Error(Error::kSystem, "libgcrypt failed in ", what, ": ", gcry_strerror(status));
}

Digest sha256(std::initializer_list<ConstBytes> parts) {
  Digest digest;
  hashParts(0, parts, digest.data());
  return digest;
}

Secret hkdfExtract(ConstBytes salt, ConstBytes input) {
  Secret key;
  hashParts(GCRY_MD_FLAG_HMAC, {salt, input}, key.data());
  return key;
}

void hkdfExpand(const Secret& key, ConstBytes info, Bytes out) {
  Secret block;
  if (out.size() > 255 * block.size()) throw Error(Error::kInternal, "HKDF cannot make ", out.size(), " bytes");
  for (uint8_t index = 1; !out.empty(); ++index) {
    const Secret previous = block;
    hashParts(GCRY_MD_FLAG_HMAC, {key, index > 1 ? ConstBytes(previous) : ConstBytes(), info, {&index, 1}},
              block.data());
    const size_t bytes = std::min(out.size(), block.size());
    std::copy_n(block.begin(), bytes, out.begin());
    out = out.subspan(bytes);
  }
}

PublicKey x25519PublicKey(const Secret& privateKey) {
  PublicKey key;
  multiply(key.data(), privateKey, nullptr);
  return key;
}

Secret x25519(const Secret& privateKey, const PublicKey& peer) {
  Secret shared;
  multiply(shared.data(), privateKey, peer.data());
  if (equalInConstantTime(shared, Secret())) throw Error(Error::kAuthentication, "an X25519 key has small order");
  return shared;
}

}  // namespace hushring
