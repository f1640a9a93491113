// Preloaded into a process, this appends a line to RECORDER_FILE for each use of a key: by the host's cipher libraries,
// and under softgpu by the jobs in a worker's mailbox. It keeps no secret itself. journal.py reads the lines.
#include <dlfcn.h>
#include <fcntl.h>
#include <gcrypt.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <string>

#include "kernels/device/worker.h"

#ifdef HUSHRING_HAVE_IPSEC_MB
#include <intel-ipsec-mb.h>
#endif

#define REAL(function) reinterpret_cast<decltype(&(function))>(dlsym(RTLD_NEXT, #function))

namespace {

using hushring::Job;

// A byte at a time, so that no register holds a key when the compiler next spills it.
std::string hex(const volatile void* bytes, size_t count) {
  std::string text = "x";
  for (size_t i = 0; i < count; ++i) {
    for (const int shift : {4, 0})
      text += "0123456789abcdef"[static_cast<const volatile uint8_t*>(bytes)[i] >> shift & 15];
  }
  return text;
}

void record(const char* event, const std::string& first, const std::string& second, const std::string& third = "x",
            uint64_t bytes = 0) {
  static const char* const path = std::getenv("RECORDER_FILE");
  static const int file = open(path ? path : "", O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  // What the CPU does in a worker's place counts as the device engine's.
  char thread[16] = {};
  prctl(PR_GET_NAME, thread);
  const bool takenOver = std::strcmp(thread, "hushring copy") == 0 && !std::strchr(event, '_');
  char line[512];
  const int size = std::snprintf(line, sizeof line, "%d %s%s %s %s %s %lu\n", getpid(), takenOver ? "device_" : "",
                                 event, first.c_str(), second.c_str(), third.c_str(), bytes);
  if (write(file, line, size) != size) std::abort();
}

// ---- libgcrypt ----

thread_local char startText[40];  // the nonce or the counter block that this thread has just set
thread_local bool counterMode;

void noteStart(const void* bytes, size_t count, bool counter) {
  std::snprintf(startText, sizeof startText, "%s", hex(bytes, count).c_str());
  counterMode = counter;
}

std::string nameOf(const void* handle) { return hex(&handle, sizeof handle); }

// ---- ipsec-mb, whose expanded keys begin with the key ----

#ifdef HUSHRING_HAVE_IPSEC_MB
template <aes_gcm_enc_dec_t IMB_MGR::* kEntry, size_t kKeyBytes, bool kSeals>
void watch(IMB_MGR& manager) {
  static const aes_gcm_enc_dec_t real = manager.*kEntry;
  manager.*kEntry = [](const gcm_key_data* key, gcm_context_data* context, uint8_t* out, const uint8_t* in,
                       uint64_t bytes, const uint8_t* nonce, auto... rest) {
    record(kSeals ? "seal" : "open", hex(key->expanded_keys, kKeyBytes), hex(nonce, 12), "x", bytes);
    real(key, context, out, in, bytes, nonce, rest...);
  };
}

template <chacha_poly_enc_dec_update_t IMB_MGR::* kEntry, bool kSeals>
void watchChaCha(IMB_MGR& manager) {
  static const chacha_poly_enc_dec_update_t real = manager.*kEntry;
  manager.*
      kEntry = [](const void* key, chacha20_poly1305_context_data* context, void* out, const void* in, uint64_t bytes) {
    record(kSeals ? "seal" : "open", hex(key, 32), hex(context->IV, 12), "x", bytes);
    real(key, context, out, in, bytes);
  };
}
#endif

// ---- The mailbox ----

std::atomic<pid_t> gpuOwner;
std::atomic<bool> workersHeld;
std::mutex mailboxMutex;

struct Watched {
  hushring::WorkerMemory memory;
  uint64_t seen;
  std::set<uint64_t> recalled;
};
auto& mailboxes = *new std::map<const Job*, Watched>;  // the library's threads outlive static objects

void recordSegments(const Job& job, const std::string& event, const std::string& key, const uint32_t* iv) {
  for (uint32_t i = 0, left = job.bytes; left > 0; ++i) {
    const uint32_t bytes = std::min<size_t>(left, hushring::kSegmentBytes);
    left -= bytes;
    const uint32_t position = (left > 0 ? job.position & ~hushring::kLastSegmentBit : job.position) + i;
    const uint32_t nonce[] = {iv[0] ^ htobe32(job.message >> 32), iv[1] ^ htobe32(job.message),
                              iv[2] ^ htobe32(position)};
    record(event.c_str(), key, hex(nonce, sizeof nonce), "x", bytes);
  }
}

void recordMasks(const Job& job, const std::string& source, const std::string& key) {
  const hushring::PackedFormat format = job.pass.format;
  const bool chained = job.kind == Job::kMask && format.scheme() != hushring::hear::Scheme::kHfpSumV1;
  const uint64_t first = chained ? job.pass.contributor : 0, width = format.elementBytes();
  for (uint64_t stream = first; stream <= first + chained && stream < format.contributors(); ++stream) {
    const uint64_t counter[] = {htobe64(job.message),
                                htobe64(stream << 48 | job.position * width * hushring::hear::kBlockCodewords / 16)};
    record((source + "keystream").c_str(), key, hex(counter, sizeof counter), "x", job.bytes * width);
  }
}

void recordJob(const hushring::WorkerMemory& memory, const Job& job, const std::string& source) {
  const hushring::KeyMaterial& material = memory.keyMaterial[job.key];
  const auto key = [&] { return hex(material.key, material.rounds == 14 ? 32 : 16); };
  if (job.kind == Job::kSeal || job.kind == Job::kSealChaCha) recordSegments(job, source + "seal", key(), material.iv);
  if (job.kind == Job::kOpen || job.kind == Job::kOpenChaCha) recordSegments(job, source + "open", key(), material.iv);
  if (job.kind == Job::kMask || job.kind == Job::kUnmask) recordMasks(job, source, key());
}

// No worker runs a job that was recalled, so its line is taken back.
void recordNewJobs() {
  const std::lock_guard lock(mailboxMutex);
  for (auto& [ring, mailbox] : mailboxes) {
    const uint64_t mask = mailbox.memory.ringMask;
    for (; mailbox.seen < __atomic_load_n(mailbox.memory.posted, __ATOMIC_ACQUIRE); ++mailbox.seen) {
      recordJob(mailbox.memory, ring[mailbox.seen & mask], "device_");
    }
    for (uint64_t job = mailbox.seen - std::min(mailbox.seen, mask); job < mailbox.seen; ++job) {
      if (ring[job & mask].cancelled == hushring::kRecalled && mailbox.recalled.insert(job).second) {
        recordJob(mailbox.memory, ring[job & mask], "recalled_");
      }
    }
  }
}

}  // namespace

// The engine calls this after each post and each recall, before the job's key or its place in the ring can go.
void std::condition_variable::notify_one() noexcept {
  if (gpuOwner == getpid()) recordNewJobs();
  pthread_cond_signal(native_handle());
}

extern "C" {

// While they are held, jobs pile up in the mailbox.
void recorder_hold_workers(int held) { workersHeld = held; }

void softgpu_before_launch(const char* kernel, void** arguments) {
  if (!std::strstr(kernel, "WorkerMemory")) return;
  while (workersHeld) usleep(1000);
  const std::lock_guard lock(mailboxMutex);
  const auto& memory = *static_cast<hushring::WorkerMemory*>(arguments[0]);
  mailboxes.try_emplace(memory.ring, Watched{memory, 0});
  gpuOwner = getpid();
}

gcry_error_t gcry_cipher_setkey(gcry_cipher_hd_t handle, const void* key, size_t bytes) {
  record("handle", nameOf(handle), hex(key, bytes));
  return REAL(gcry_cipher_setkey)(handle, key, bytes);
}

gcry_error_t gcry_cipher_setiv(gcry_cipher_hd_t handle, const void* nonce, size_t bytes) {
  noteStart(nonce, bytes, false);
  return REAL(gcry_cipher_setiv)(handle, nonce, bytes);
}

gcry_error_t gcry_cipher_setctr(gcry_cipher_hd_t handle, const void* counter, size_t bytes) {
  noteStart(counter, bytes, true);
  return REAL(gcry_cipher_setctr)(handle, counter, bytes);
}

gcry_error_t gcry_cipher_encrypt(gcry_cipher_hd_t handle, void* out, size_t room, const void* in, size_t bytes) {
  record(counterMode ? "keystream" : "seal", nameOf(handle), startText, "x", bytes);
  return REAL(gcry_cipher_encrypt)(handle, out, room, in, bytes);
}

gcry_error_t gcry_cipher_decrypt(gcry_cipher_hd_t handle, void* out, size_t room, const void* in, size_t bytes) {
  record("open", nameOf(handle), startText, "x", bytes);
  return REAL(gcry_cipher_decrypt)(handle, out, room, in, bytes);
}

// HKDF's expansion has four parts: the key, the block before, the label and an index.
gcry_error_t gcry_md_hash_buffers(int algorithm, unsigned flags, void* digest, const gcry_buffer_t* parts, int count) {
  const std::string key = hex(parts[0].data, parts[0].len);  // the digest may overwrite it
  const gcry_error_t status = REAL(gcry_md_hash_buffers)(algorithm, flags, digest, parts, count);
  if (flags & GCRY_MD_FLAG_HMAC)
    record("hmac", key, hex(digest, 32), count == 4 ? hex(parts[2].data, parts[2].len) : "x");
  return status;
}

#ifdef HUSHRING_HAVE_IPSEC_MB
IMB_MGR* alloc_mb_mgr(uint64_t flags) {
  return std::getenv("RECORDER_WITHOUT_IPSEC_MB") ? nullptr : REAL(alloc_mb_mgr)(flags);
}

void init_mb_mgr_auto(IMB_MGR* manager, IMB_ARCH* architecture) {
  REAL(init_mb_mgr_auto)(manager, architecture);
  watch<&IMB_MGR::gcm128_enc, 16, true>(*manager);
  watch<&IMB_MGR::gcm256_enc, 32, true>(*manager);
  watch<&IMB_MGR::gcm128_dec, 16, false>(*manager);
  watch<&IMB_MGR::gcm256_dec, 32, false>(*manager);
  watchChaCha<&IMB_MGR::chacha20_poly1305_enc_update, true>(*manager);
  watchChaCha<&IMB_MGR::chacha20_poly1305_dec_update, false>(*manager);
#ifdef IMB_SUBMIT_CIPHER_BURST_NOCHECK
  static const submit_cipher_burst_t real = manager->submit_cipher_burst_nocheck;
  manager->submit_cipher_burst_nocheck = [](IMB_MGR* self, IMB_JOB* jobs, uint32_t count, auto... rest) {
    for (const IMB_JOB* job = jobs; job < jobs + count; ++job) {
      record("keystream", hex(job->enc_keys, job->key_len_in_bytes), hex(job->iv, job->iv_len_in_bytes), "x",
             job->msg_len_to_cipher_in_bytes);
    }
    return real(self, jobs, count, rest...);
  };
#endif
}
#endif

}  // extern "C"
