#include "crypto/primitives.h"

#include <gcrypt.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "crypto/gcrypt_handles.h"

namespace hushring {
namespace {

// Many times what libgcrypt allocates for one X25519 multiplication.
constexpr size_t kHeadroomBytes = 64 << 10;

std::mutex opening;
// Registered at load, so that fork() takes this lock after all our others: prepare handlers run in reverse order.
const int forkStatus = pthread_atfork([] { opening.lock(); }, [] { opening.unlock(); }, [] { opening.unlock(); });

// libgcrypt aborts if it cannot allocate a big number, and only the host program may set its handlers for that. So
// probe the heap and throw first. Another thread can still take the last memory in between.
void requireHeadroom() {
  void* const volatile probe = std::malloc(kHeadroomBytes);
  if (!probe) throw std::bad_alloc();
  std::free(probe);
}

// libgcrypt frees its copies of the scalar and the product without wiping them. Allocators hand a thread the blocks
// that it freed last, so allocating blocks of that size gets them back to be wiped.
void wipeFreedCopies() {
  std::array<void*, 32> blocks{};
  for (void*& block : blocks) {
    block = std::malloc(Secret::size());
    if (block) wipe(block, Secret::size());
  }
  for (void* block : blocks) std::free(block);
}

// With GCRY_MD_FLAG_HMAC the first part is the key.
void hashParts(unsigned flags, std::initializer_list<ConstBytes> parts, uint8_t* digest) {
  requireGcrypt();
  static uint8_t nothing;
  std::vector<gcry_buffer_t> buffers;
  for (const ConstBytes part : parts) {
    buffers.push_back({.len = part.size(), .data = part.empty() ? &nothing : const_cast<uint8_t*>(part.data())});
  }
  const auto noFork = holdOffForks();
  checkGcrypt(gcry_md_hash_buffers(GCRY_MD_SHA256, flags, digest, buffers.data(), buffers.size()), "SHA-256");
}

void multiply(uint8_t* result, const Secret& scalar, const uint8_t* point) {
  requireGcrypt();
  if (gcry_fips_mode_active()) {
    throw Error(Error::kSystem, "libgcrypt is in FIPS mode, which refuses the X25519 that the handshake needs");
  }
  requireHeadroom();
  // libgcrypt caches the curve's prime at its first use, without a lock.
  static std::atomic<bool> cached = false;
  const auto alone = cached ? std::unique_lock<std::mutex>() : holdOffForks();
  const gcry_error_t status = gcry_ecc_mul_point(GCRY_ECC_CURVE25519, result, scalar.data(), point);
  wipeFreedCopies();
  checkGcrypt(status, "X25519");
  cached = true;
}

}  // namespace

void requireGcrypt() {
  static const bool recent = [] {
    // libgcrypt reads a file as it starts and aborts if it cannot, so check first that a descriptor is available.
    if (!Descriptor(eventfd(0, EFD_CLOEXEC))) throw Error(Error::kSystem, "cannot start libgcrypt: ", describeErrno());
    return gcry_check_version("1.9.0") != nullptr;
  }();
  if (!recent) throw Error(Error::kSystem, "libgcrypt ", gcry_check_version(nullptr), " is too old: 1.9 is needed");
}

std::unique_lock<std::mutex> holdOffForks() {
  if (forkStatus != 0) throw std::bad_alloc();
  return std::unique_lock(opening);
}

void checkGcrypt(unsigned status, const char* what) {
  if (status != 0) throw Error(Error::kSystem, "libgcrypt failed in ", what, ": ", gcry_strerror(status));
}

Digest sha256(std::initializer_list<ConstBytes> parts) {
  Digest digest;
  hashParts(0, parts, digest.data());
  return digest;
}

Secret hkdfExtract(ConstBytes salt, ConstBytes input) {
  Secret key;
  hashParts(GCRY_MD_FLAG_HMAC, {salt, input}, key.data());
  return key;
}

void hkdfExpand(const Secret& key, ConstBytes info, Bytes out) {
  Secret block;
  if (out.size() > 255 * block.size()) throw Error(Error::kInternal, "HKDF cannot make ", out.size(), " bytes");
  for (uint8_t index = 1; !out.empty(); ++index) {
    const Secret previous = block;
    hashParts(GCRY_MD_FLAG_HMAC, {key, index > 1 ? ConstBytes(previous) : ConstBytes(), info, {&index, 1}},
              block.data());
    const size_t bytes = std::min(out.size(), block.size());
    std::copy_n(block.begin(), bytes, out.begin());
    out = out.subspan(bytes);
  }
}

PublicKey x25519PublicKey(const Secret& privateKey) {
  PublicKey key;
  multiply(key.data(), privateKey, nullptr);
  return key;
}

Secret x25519(const Secret& privateKey, const PublicKey& peer) {
  Secret shared;
  multiply(shared.data(), privateKey, peer.data());
  if (equalInConstantTime(shared, Secret())) throw Error(Error::kAuthentication, "an X25519 key has small order");
  return shared;
}

}  // namespace hushring
