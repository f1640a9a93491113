#include "crypto/aead.h"

#include "base/error.h"
#include "base/log.h"
#include "crypto/gcrypt_handles.h"

#ifdef HUSHRING_HAVE_IPSEC_MB
#include <intel-ipsec-mb.h>
#endif

namespace hushring {
namespace {

// The computed tag is wiped, because it would make a forged message valid. It lives on the stack rather than in secret
// memory, since every message needs one.
struct ExpectedTag {
  std::array<uint8_t, kTagBytes> bytes{};
  ~ExpectedTag() { wipe(bytes.data(), bytes.size()); }
};

class GcryptAead final : public Aead {
 public:
  GcryptAead(ConstBytes key, int mode, const char* name) : key_(key, mode, name) {}

  void seal(const Nonce& nonce, ConstBytes associated, ConstBytes in, uint8_t* out, uint8_t* tag) const override {
    run(gcry_cipher_encrypt, nonce, associated, in, out, tag);
  }

  bool open(const Nonce& nonce, ConstBytes associated, ConstBytes in, uint8_t* out, const uint8_t* tag) const override {
    ExpectedTag expected;
    run(gcry_cipher_decrypt, nonce, associated, in, out, expected.bytes.data());
    return equalInConstantTime(expected.bytes, {tag, kTagBytes});
  }

 private:
  void run(decltype(&gcry_cipher_encrypt) transform, const Nonce& nonce, ConstBytes associated, ConstBytes in,
           uint8_t* out, uint8_t* tag) const {
    const GcryptKey::ScopedHandle handle(key_);
    checkGcrypt(gcry_cipher_setiv(handle.get(), nonce.data(), nonce.size()), key_.name());
    if (!associated.empty()) {
      checkGcrypt(gcry_cipher_authenticate(handle.get(), associated.data(), associated.size()), key_.name());
    }
    if (!in.empty()) checkGcrypt(transform(handle.get(), out, in.size(), in.data(), in.size()), key_.name());
    checkGcrypt(gcry_cipher_gettag(handle.get(), tag, kTagBytes), key_.name());
  }

  GcryptKey key_;
};

#ifdef HUSHRING_HAVE_IPSEC_MB

// The ipsec-mb manager, or null if the library is unusable. Threads can share it, because only its function pointers
// are used and those keep no state in it.
const IMB_MGR* ipsecMb() {
  static const IMB_MGR* const manager = []() -> IMB_MGR* {
    if (!__builtin_cpu_supports("aes") || !__builtin_cpu_supports("pclmul")) return nullptr;
    // Require the exact version: releases change the sizes of structures that we allocate, under one soname.
    if (imb_get_version() != IMB_VERSION_NUM) {
      logWarning("using libgcrypt, which may be slower, since ipsec-mb ", imb_get_version_str(),
                 " is loaded and this build is for " IMB_VERSION_STR);
      return nullptr;
    }
    IMB_MGR* fresh = alloc_mb_mgr(0);
    if (fresh) init_mb_mgr_auto(fresh, nullptr);
    return fresh && imb_get_errno(fresh) == 0 ? fresh : nullptr;
  }();
  return manager;
}

// ipsec-mb answers a null buffer by doing nothing, which would leave an expected tag that covers no text.
void requireBuffers(ConstBytes in, const uint8_t* out) {
  if (!in.empty() && (!in.data() || !out)) throw Error(Error::kUsage, "a buffer's address is null");
}

class IpsecMbGcm final : public Aead {
 public:
  IpsecMbGcm(const IMB_MGR& manager, ConstBytes key)
      : encrypt_(key.size() == 16 ? manager.gcm128_enc : manager.gcm256_enc),
        decrypt_(key.size() == 16 ? manager.gcm128_dec : manager.gcm256_dec) {
    (key.size() == 16 ? manager.gcm128_pre : manager.gcm256_pre)(key.data(), &key_);
  }

  void seal(const Nonce& nonce, ConstBytes associated, ConstBytes in, uint8_t* out, uint8_t* tag) const override {
    run(encrypt_, nonce, associated, in, out, tag);
  }

  bool open(const Nonce& nonce, ConstBytes associated, ConstBytes in, uint8_t* out, const uint8_t* tag) const override {
    ExpectedTag expected;
    run(decrypt_, nonce, associated, in, out, expected.bytes.data());
    return equalInConstantTime(expected.bytes, {tag, kTagBytes});
  }

 private:
  void run(aes_gcm_enc_dec_t transform, const Nonce& nonce, ConstBytes associated, ConstBytes in, uint8_t* out,
           uint8_t* tag) const {
    requireBuffers(in, out);
    gcm_context_data context;
    transform(&key_, &context, out, in.data(), in.size(), nonce.data(), associated.data(), associated.size(), tag,
              kTagBytes);
    wipe(&context, sizeof context);
  }

  aes_gcm_enc_dec_t encrypt_, decrypt_;
  alignas(64) gcm_key_data key_{};
};

class IpsecMbChaChaPoly final : public Aead {
 public:
  IpsecMbChaChaPoly(const IMB_MGR& manager, ConstBytes key) : manager_(manager) { Writer(key_).bytes(key); }

  void seal(const Nonce& nonce, ConstBytes associated, ConstBytes in, uint8_t* out, uint8_t* tag) const override {
    run(manager_.chacha20_poly1305_enc_update, nonce, associated, in, out, tag);
  }

  bool open(const Nonce& nonce, ConstBytes associated, ConstBytes in, uint8_t* out, const uint8_t* tag) const override {
    ExpectedTag expected;
    run(manager_.chacha20_poly1305_dec_update, nonce, associated, in, out, expected.bytes.data());
    return equalInConstantTime(expected.bytes, {tag, kTagBytes});
  }

 private:
  void run(chacha_poly_enc_dec_update_t transform, const Nonce& nonce, ConstBytes associated, ConstBytes in,
           uint8_t* out, uint8_t* tag) const {
    requireBuffers(in, out);
    chacha20_poly1305_context_data context;
    manager_.chacha20_poly1305_init(key_.data(), &context, nonce.data(), associated.data(), associated.size());
    if (!in.empty()) transform(key_.data(), &context, out, in.data(), in.size());
    manager_.chacha20_poly1305_finalize(&context, tag, kTagBytes);
    wipe(&context, sizeof context);
  }

  const IMB_MGR& manager_;
  Secret key_;
};

#endif

}  // namespace

CipherLibrary fastestCipherLibrary() {
#ifdef HUSHRING_HAVE_IPSEC_MB
  if (ipsecMb()) return CipherLibrary::kIpsecMb;
#endif
  return CipherLibrary::kGcrypt;
}

std::string_view cipherLibraryName(CipherLibrary library) {
  return library == CipherLibrary::kIpsecMb ? "ipsec-mb" : "libgcrypt";
}

std::unique_ptr<Aead> Aead::create(Cipher cipher, ConstBytes key, CipherLibrary library) {
  if (key.size() != keyBytesOf(cipher)) {
    throw Error(Error::kInternal, "a key of ", key.size(), " bytes for ", cipherName(cipher));
  }
  const bool chacha = cipher == Cipher::kChaCha20Poly1305;
  if (library == CipherLibrary::kGcrypt) {
    return chacha ? std::make_unique<GcryptAead>(key, GCRY_CIPHER_MODE_POLY1305, "ChaCha20-Poly1305")
                  : std::make_unique<GcryptAead>(key, GCRY_CIPHER_MODE_GCM, "AES-GCM");
  }
#ifdef HUSHRING_HAVE_IPSEC_MB
  if (ipsecMb() && chacha) return std::make_unique<IpsecMbChaChaPoly>(*ipsecMb(), key);
  if (ipsecMb()) return std::make_unique<IpsecMbGcm>(*ipsecMb(), key);
#endif
  throw Error(Error::kUsage, "ipsec-mb is not available in this build or on this machine");
}

}  // namespace hushring
