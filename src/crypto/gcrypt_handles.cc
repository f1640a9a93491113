#include "crypto/gcrypt_handles.h"

#include <pthread.h>

#include <algorithm>

namespace hushring {
namespace {

using Handles = std::list<GcryptKey::Handle>;

// More are opened only while all of a kind are at work.
constexpr size_t kEnoughHandles = 64;
// libgcrypt does not tell a handle's size. With the table for GHASH that some builds have, it is under 7 KiB.
constexpr size_t kMostHandleBytes = 8 << 10;

std::mutex idleMutex;
const int forkStatus = pthread_atfork([] { idleMutex.lock(); }, [] { idleMutex.unlock(); }, [] { idleMutex.unlock(); });

// The last used comes first. Never destroyed, since our threads outlive static objects.
Handles& idleHandles() {
  static auto* const handles = new Handles;
  return *handles;
}

// Setting a key overwrites all that was derived from the last one, and resetting all that was computed with it.
gcry_error_t blank(GcryptKey::Handle& handle) {
  constexpr std::array<uint8_t, 32> kZeros{};
  handle.holds = nullptr;
  gcry_cipher_reset(handle.cipher);
  return gcry_cipher_setkey(handle.cipher, kZeros.data(), handle.keyBytes);
}

}  // namespace

GcryptKey::GcryptKey(ConstBytes key, int mode, const char* name) : keyBytes_(key.size()), mode_(mode), name_(name) {
  requireGcrypt();
  if (forkStatus != 0) throw std::bad_alloc();
  Writer(key_).bytes(key);
  const Loan beforeFirstUse(*this);
}

GcryptKey::~GcryptKey() {
  const std::lock_guard lock(idleMutex);
  for (Handle& handle : idleHandles()) {
    if (handle.holds == this) blank(handle);
  }
}

Handles GcryptKey::takeIdleHandle() const {
  const std::lock_guard lock(idleMutex);
  Handles &idle = idleHandles(), taken;
  auto chosen = std::ranges::find(idle, this, &Handle::holds);
  if (chosen == idle.end()) {
    // A blank one, else the one that has been idle longest.
    for (auto each = idle.begin(); each != idle.end() && (chosen == idle.end() || chosen->holds); ++each) {
      const bool available = !each->holds || idle.size() >= kEnoughHandles;
      if (available && each->mode == mode_ && each->keyBytes == keyBytes_) chosen = each;
    }
  }
  if (chosen != idle.end()) taken.splice(taken.end(), idle, chosen);
  return taken;
}

Handles GcryptKey::openHandle() const {
  Handles opened = {{.mode = mode_, .keyBytes = keyBytes_}};
  Handle& handle = opened.front();
  const auto noFork = holdOffForks();
  checkGcrypt(gcry_cipher_open(&handle.cipher, keyBytes_ == 16 ? GCRY_CIPHER_AES128 : GCRY_CIPHER_AES256, mode_, 0),
              name_);
  // Under the lock too, since the first key of a process runs a self-test that has no lock of its own.
  if (const gcry_error_t status = blank(handle)) {
    gcry_cipher_close(handle.cipher);
    checkGcrypt(status, name_);
  }
  leaveOutOfCoreDumps(handle.cipher, kMostHandleBytes);
  return opened;
}

GcryptKey::Loan::Loan(const GcryptKey& key) : handle_(key.takeIdleHandle()) {
  if (handle_.empty()) handle_ = key.openHandle();
  Handle& handle = handle_.front();
  if (handle.holds == &key) return;
  gcry_cipher_reset(handle.cipher);
  if (const gcry_error_t status = gcry_cipher_setkey(handle.cipher, key.key_.data(), key.keyBytes_)) {
    gcry_cipher_close(handle.cipher);
    checkGcrypt(status, key.name_);
  }
  handle.holds = &key;
}

GcryptKey::Loan::~Loan() {
  const std::lock_guard lock(idleMutex);
  idleHandles().splice(idleHandles().begin(), handle_);
}

}  // namespace hushring
