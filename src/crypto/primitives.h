// SHA-256, HMAC, HKDF and X25519, on libgcrypt.
#pragma once

#include <initializer_list>

#include "crypto/secret.h"

namespace hushring {

using Digest = std::array<uint8_t, 32>;
using PublicKey = std::array<uint8_t, 32>;

// Makes libgcrypt ready, and leaves its global settings to the host process.
void requireGcrypt();
// Throws, naming `what`, unless libgcrypt's `status` is success.
void checkGcrypt(unsigned status, const char* what);

Digest sha256(std::initializer_list<ConstBytes> parts);

// RFC 5869 with SHA-256.
Secret hkdfExtract(ConstBytes salt, ConstBytes input);
void hkdfExpand(const Secret& key, ConstBytes info, Bytes out);

PublicKey x25519PublicKey(const Secret& privateKey);
// Throws if the peer's point has small order, which would make the result zero.
Secret x25519(const Secret& privateKey, const PublicKey& peer);

}  // namespace hushring
