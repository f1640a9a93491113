// libgcrypt's cipher handles. A handle holds an expanded key and the state of one operation, so each operation borrows
// one.
#pragma once

#include <gcrypt.h>

#include <list>
#include <mutex>

#include "crypto/primitives.h"

namespace hushring {

// Hold this across any call that opens a libgcrypt handle, HMAC included. Such a call takes a global lock, which a
// child forked meanwhile would inherit locked and wait on for ever.
[[nodiscard]] std::unique_lock<std::mutex> holdOffForks();

// A key for libgcrypt. Handles live on the program's heap, so each excludes a few heap pages from core dumps. To
// limit that, all keys share a small set of handles, and a key is expanded again if another key took its handle.
class GcryptKey {
 public:
  struct Handle {
    gcry_cipher_hd_t cipher = nullptr;
    int mode = 0;
    size_t keyBytes = 0;
    const GcryptKey* holds = nullptr;
  };

  // Borrows a handle that holds the key, until the end of the scope.
  class ScopedHandle {
   public:
    explicit ScopedHandle(const GcryptKey& key);
    ScopedHandle(const ScopedHandle&) = delete;
    ScopedHandle& operator=(const ScopedHandle&) = delete;
    ~ScopedHandle();

    gcry_cipher_hd_t get() const { return handle_.front().cipher; }

   private:
    std::list<Handle> handle_;  // one node of the shared list
  };

  // The cipher is ChaCha20 in the mode GCRY_CIPHER_MODE_POLY1305, and else AES. `name` is for errors.
  GcryptKey(ConstBytes key, int mode, const char* name);
  GcryptKey(const GcryptKey&) = delete;
  GcryptKey& operator=(const GcryptKey&) = delete;
  // Wipes the key from every handle.
  ~GcryptKey();

  const char* name() const { return name_; }

 private:
  std::list<Handle> takeIdleHandle() const;
  std::list<Handle> openHandle() const;

  size_t keyBytes_;
  int mode_;
  const char* name_;
  Secret key_;
};

}  // namespace hushring
