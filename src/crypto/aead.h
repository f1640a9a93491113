// AES-GCM and ChaCha20-Poly1305 on the host, with 96-bit nonces and 128-bit tags.
#pragma once

#include <array>
#include <memory>

#include "base/settings.h"
#include "crypto/secret.h"

namespace hushring {

inline constexpr size_t kTagBytes = 16;
using Nonce = std::array<uint8_t, 12>;

constexpr size_t keyBytesOf(Cipher cipher) { return cipher == Cipher::kAes128Gcm ? 16 : 32; }

enum class CipherLibrary { kIpsecMb, kGcrypt };

// ipsec-mb where the build has it, that very release is loaded and the CPU can run it, else libgcrypt.
CipherLibrary fastestCipherLibrary();
std::string_view cipherLibraryName(CipherLibrary library);

// An expanded key, wiped on destruction. Threads may use it concurrently. `out` may equal `in.data()`.
class Aead : public InSecretMemory {
 public:
  static std::unique_ptr<Aead> create(Cipher cipher, ConstBytes key, CipherLibrary library = fastestCipherLibrary());
  virtual ~Aead() = default;

  virtual void seal(const Nonce& nonce, ConstBytes associated, ConstBytes in, uint8_t* out, uint8_t* tag) const = 0;
  // Writes `out` before the tag is verified, so `out` must be private memory.
  [[nodiscard]] virtual bool open(const Nonce& nonce, ConstBytes associated, ConstBytes in, uint8_t* out,
                                  const uint8_t* tag) const = 0;
};

}  // namespace hushring
