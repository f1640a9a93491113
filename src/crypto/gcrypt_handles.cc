#include "crypto/gcrypt_handles.h"

#include <pthread.h>

#include <algorithm>

namespace hushring {
namespace {

using Handles = std::list<GcryptKey::Handle>;

// With this many idle handles, a key takes over another key's. More are opened only if all of its kind are busy.
constexpr size_t kEnoughHandles = 64;
// libgcrypt does not tell a handle's size. With the table for GHASH that some builds have, it is under 7 KiB.
constexpr size_t kMostHandleBytes = 8 << 10;

std::mutex idleMutex;
const int forkStatus = pthread_atfork([] { idleMutex.lock(); }, [] { idleMutex.unlock(); }, [] { idleMutex.unlock(); });

// Most recently used first. Never destroyed, since our threads outlive static objects.
Handles& idleHandles() {
  static auto* const handles = new Handles;
  return *handles;
}

// Wipes a handle. Setting a zero key overwrites the key schedule, and the reset overwrites the operation's state.
gcry_error_t blank(GcryptKey::Handle& handle) {
  constexpr std::array<uint8_t, 32> kZeros{};
  handle.holds = nullptr;
  gcry_cipher_reset(handle.cipher);
  const gcry_error_t status = gcry_cipher_setkey(handle.cipher, kZeros.data(), handle.keyBytes);
  if (status || handle.mode != GCRY_CIPHER_MODE_POLY1305) return status;
  // ChaCha20 keeps its last block of keystream through both. Setting a nonce makes another.
  return gcry_cipher_setiv(handle.cipher, kZeros.data(), 12);
}

}  // namespace

GcryptKey::GcryptKey(ConstBytes key, int mode, const char* name) : keyBytes_(key.size()), mode_(mode), name_(name) {
  requireGcrypt();
  if (forkStatus != 0) throw std::bad_alloc();
  Writer(key_).bytes(key);
  const ScopedHandle beforeFirstUse(*this);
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
    // Prefer a blank handle, else the least recently used.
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
  const int aes = keyBytes_ == 16 ? GCRY_CIPHER_AES128 : GCRY_CIPHER_AES256;
  checkGcrypt(
      gcry_cipher_open(&handle.cipher, mode_ == GCRY_CIPHER_MODE_POLY1305 ? GCRY_CIPHER_CHACHA20 : aes, mode_, 0),
      name_);
  // Set the key under the lock too: a process's first key triggers a libgcrypt self-test that is not thread-safe.
  if (const gcry_error_t status = blank(handle)) {
    gcry_cipher_close(handle.cipher);
    checkGcrypt(status, name_);
  }
  leaveOutOfCoreDumps(handle.cipher, kMostHandleBytes);
  return opened;
}

GcryptKey::ScopedHandle::ScopedHandle(const GcryptKey& key) : handle_(key.takeIdleHandle()) {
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

GcryptKey::ScopedHandle::~ScopedHandle() {
  const std::lock_guard lock(idleMutex);
  idleHandles().splice(idleHandles().begin(), handle_);
}

}  // namespace hushring
