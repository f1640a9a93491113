#include "crypto/ctr.h"

#include "base/error.h"
#include "base/machine.h"
#include "crypto/gcrypt_handles.h"

#ifdef HUSHRING_HAVE_IPSEC_MB
#include <intel-ipsec-mb.h>
#endif

namespace hushring {
namespace {

// Neither library exposes raw keystream, so we encrypt zeros.
alignas(64) constexpr uint8_t kZeros[Ctr::kMaxBytes] = {};

class GcryptCtr final : public Ctr {
 public:
  explicit GcryptCtr(ConstBytes key) : key_(key, GCRY_CIPHER_MODE_CTR, "AES-CTR") {}

  void generate(const CounterBlock& first, Bytes keystream) const override {
    const GcryptKey::ScopedHandle handle(key_);
    checkGcrypt(gcry_cipher_setctr(handle.get(), first.data(), first.size()), "AES-CTR");
    checkGcrypt(gcry_cipher_encrypt(handle.get(), keystream.data(), keystream.size(), kZeros, keystream.size()),
                "AES-CTR");
  }

 private:
  GcryptKey key_;
};

#ifdef IMB_SUBMIT_CIPHER_BURST_NOCHECK

// ipsec-mb runs counter mode through a job manager that is not thread-safe, so each thread has its own.
IMB_MGR* threadsManager() {
  thread_local std::unique_ptr<IMB_MGR, decltype(&free_mb_mgr)> manager(nullptr, free_mb_mgr);
  if (!manager) {
    manager.reset(alloc_mb_mgr(0));
    if (!manager) throw std::bad_alloc();
    init_mb_mgr_auto(manager.get(), nullptr);
  }
  return manager.get();
}

class IpsecMbCtr final : public Ctr {
 public:
  explicit IpsecMbCtr(ConstBytes key) : keyBytes_(key.size() == 16 ? IMB_KEY_128_BYTES : IMB_KEY_256_BYTES) {
    const IMB_MGR& manager = *threadsManager();
    SecretBytes<kScheduleBytes> forDecrypting;
    (key.size() == 16 ? manager.keyexp_128 : manager.keyexp_256)(key.data(), schedule_.data(), forDecrypting.data());
  }

  void generate(const CounterBlock& first, Bytes keystream) const override {
    // Kept, because clearing it takes a string instruction, which waits for the stores of the caller's last loop.
    thread_local IMB_JOB job{};
    job.enc_keys = schedule_.data();
    job.key_len_in_bytes = keyBytes_;
    job.src = kZeros;
    job.dst = keystream.data();
    job.msg_len_to_cipher_in_bytes = keystream.size();
    job.iv = first.data();
    job.iv_len_in_bytes = first.size();
    if (IMB_SUBMIT_CIPHER_BURST_NOCHECK(threadsManager(), &job, 1, IMB_CIPHER_CNTR, IMB_DIR_ENCRYPT, keyBytes_) != 1) {
      throw Error(Error::kSystem, "ipsec-mb failed in AES-CTR");
    }
  }

 private:
  static constexpr size_t kScheduleBytes = 15 * 16;

  IMB_KEY_SIZE_BYTES keyBytes_;
  SecretBytes<kScheduleBytes> schedule_;
};

#endif

}  // namespace

CipherLibrary ctrLibraryFor([[maybe_unused]] CipherLibrary library) {
#ifdef IMB_SUBMIT_CIPHER_BURST_NOCHECK
  if (!__builtin_cpu_supports("vaes") || widestVectorUnit() == VectorUnit::kAvx512) return library;
#endif
  return CipherLibrary::kGcrypt;
}

std::unique_ptr<Ctr> Ctr::create(ConstBytes key, [[maybe_unused]] CipherLibrary library) {
  if (key.size() != 16 && key.size() != 32) throw Error(Error::kInternal, "an AES key of ", key.size(), " bytes");
#ifdef IMB_SUBMIT_CIPHER_BURST_NOCHECK
  if (library == CipherLibrary::kIpsecMb && fastestCipherLibrary() == library) return std::make_unique<IpsecMbCtr>(key);
#endif
  return std::make_unique<GcryptCtr>(key);
}

}  // namespace hushring
