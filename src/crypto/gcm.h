// AES-GCM on the host, with 96-bit nonces and 128-bit tags.
#pragma once

#include <array>
#include <memory>

#include "crypto/secret.h"

namespace hushring {

inline constexpr size_t kTagBytes = 16;
using Nonce = std::array<uint8_t, 12>;

enum class GcmLibrary { kIpsecMb, kGcrypt };

// ipsec-mb where the build has it, that very release is loaded and the CPU can run it, else libgcrypt.
GcmLibrary fastestGcmLibrary();
std::string_view gcmLibraryName(GcmLibrary library);

// An expanded key, wiped on destruction. Threads may use it concurrently. `out` may equal `in.data()`.
class Gcm : public InSecretMemory {
 public:
  // The key has 16 or 32 bytes.
  static std::unique_ptr<Gcm> create(ConstBytes key, GcmLibrary library = fastestGcmLibrary());
  virtual ~Gcm() = default;

  virtual void seal(const Nonce& nonce, ConstBytes associated, ConstBytes in, uint8_t* out, uint8_t* tag) const = 0;
  // Writes `out` before the tag is verified, so `out` must be private memory.
  [[nodiscard]] virtual bool open(const Nonce& nonce, ConstBytes associated, ConstBytes in, uint8_t* out,
                                  const uint8_t* tag) const = 0;
};

}  // namespace hushring
