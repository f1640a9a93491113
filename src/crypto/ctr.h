// AES in counter mode on the host, as a source of keystream.
#pragma once

#include "crypto/aead.h"

namespace hushring {

using CounterBlock = std::array<uint8_t, 16>;

// Which library makes the keystream where `library` does AES-GCM. ipsec-mb needs version 1.3 for it, and uses VAES only
// with AVX-512, so on a processor that has VAES alone libgcrypt is twice as fast.
CipherLibrary ctrLibraryFor(CipherLibrary library);

// An expanded key, wiped on destruction. Threads may use it concurrently; each may allocate on its first call.
class Ctr {
 public:
  static constexpr size_t kMaxBytes = 16 << 10;

  // The key has 16 or 32 bytes. An ipsec-mb before 1.3 leaves the work to libgcrypt.
  static std::unique_ptr<Ctr> create(ConstBytes key, CipherLibrary library);
  virtual ~Ctr() = default;

  // Fills 1 to kMaxBytes bytes. The counter is big-endian, and its last 32 bits must not wrap on the way.
  virtual void generate(const CounterBlock& first, Bytes keystream) const = 0;
};

}  // namespace hushring
