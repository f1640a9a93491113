#include "crypto/gcm.h"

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

class GcryptGcm final : public Gcm {
 public:
  explicit GcryptGcm(ConstBytes key) : key_(key, GCRY_CIPHER_MODE_GCM, "AES-GCM") {}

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
    checkGcrypt(gcry_cipher_setiv(handle.get(), nonce.data(), nonce.size()), "AES-GCM");
    if (!associated.empty()) {
      checkGcrypt(gcry_cipher_authenticate(handle.get(), associated.data(), associated.size()), "AES-GCM");
    }
    if (!in.empty()) checkGcrypt(transform(handle.get(), out, in.size(), in.data(), in.size()), "AES-GCM");
    checkGcrypt(gcry_cipher_gettag(handle.get(), tag, kTagBytes), "AES-GCM");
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

class IpsecMbGcm final : public Gcm {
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
    // ipsec-mb answers a null buffer by doing nothing, which would leave an expected tag of zeros.
    if (!in.empty() && (!in.data() || !out)) throw Error(Error::kUsage, "a buffer's address is null");
    gcm_context_data context;
    transform(&key_, &context, out, in.data(), in.size(), nonce.data(), associated.data(), associated.size(), tag,
              kTagBytes);
    wipe(&context, sizeof context);
  }

  aes_gcm_enc_dec_t encrypt_, decrypt_;
  alignas(64) gcm_key_data key_{};
};

#endif

}  // namespace

GcmLibrary fastestGcmLibrary() {
#ifdef HUSHRING_HAVE_IPSEC_MB
  if (ipsecMb()) return GcmLibrary::kIpsecMb;
#endif
  return GcmLibrary::kGcrypt;
}

std::string_view gcmLibraryName(GcmLibrary library) {
  return library == GcmLibrary::kIpsecMb ? "ipsec-mb" : "libgcrypt";
}

std::unique_ptr<Gcm> Gcm::create(ConstBytes key, GcmLibrary library) {
  if (key.size() != 16 && key.size() != 32) throw Error(Error::kInternal, "an AES key of ", key.size(), " bytes");
  if (library == GcmLibrary::kGcrypt) return std::make_unique<GcryptGcm>(key);
#ifdef HUSHRING_HAVE_IPSEC_MB
  if (ipsecMb()) return std::make_unique<IpsecMbGcm>(*ipsecMb(), key);
#endif
  throw Error(Error::kUsage, "ipsec-mb is not available in this build or on this machine");
}

}  // namespace hushring
