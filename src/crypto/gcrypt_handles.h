// libgcrypt's cipher handles. A handle holds an expanded key and the state of one operation, so each operation borrows
// one.
#pragma once

#include <gcrypt.h>

#include <list>
#include <mutex>

#include "crypto/primitives.h"

namespace hushring {

// For the time of a call that opens a handle, as HMAC does too. It takes a global lock of libgcrypt's, which a child
// would inherit held and wait on for ever.
[[nodiscard]] std::unique_lock<std::mutex> holdOffForks();

// libgcrypt puts handles on the program's heap, so each takes a few pages of it out of core dumps. To keep those few,
// all keys of a process share a small set of handles, and a key is expanded again if its handle went to another.
class GcryptKey {
 public:
  struct Handle {
    gcry_cipher_hd_t cipher = nullptr;
    int mode = 0;
    size_t keyBytes = 0;
    const GcryptKey* holds = nullptr;
  };

  // A handle with the key in it, until the end of the scope.
  class Loan {
   public:
    explicit Loan(const GcryptKey& key);
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan();

    gcry_cipher_hd_t get() const { return handle_.front().cipher; }

   private:
    std::list<Handle> handle_;  // one node of the shared list
  };

  // `name` is the mode's, for errors.
  GcryptKey(ConstBytes key, int mode, const char* name);
  GcryptKey(const GcryptKey&) = delete;
  GcryptKey& operator=(const GcryptKey&) = delete;
  // Wipes the key from every handle.
  ~GcryptKey();

 private:
  std::list<Handle> takeIdleHandle() const;
  std::list<Handle> openHandle() const;

  size_t keyBytes_;
  int mode_;
  const char* name_;
  Secret key_;
};

}  // namespace hushring
