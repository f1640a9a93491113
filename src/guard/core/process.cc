#include "guard/core/process.h"

#include <pthread.h>

#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "base/log.h"

namespace hushring::guard {
namespace {

constexpr size_t kPeersPerCause = 8, kMostCauses = 256;

Host theHost;

std::mutex warningsMutex;
const int forkStatus =
    pthread_atfork([] { warningsMutex.lock(); }, [] { warningsMutex.unlock(); }, [] { warningsMutex.unlock(); });

// Strangers choose the numbers in a cause, such as a version, so they do not make it a new one.
std::string withoutNumbers(std::string text) {
  std::erase_if(text, [](char c) { return c >= '0' && c <= '9'; });
  return text;
}

}  // namespace

void setHost(const Host& host) { [[maybe_unused]] static const Host& first = theHost = host; }

const Host& host() { return theHost; }

const JobKey& jobKey() {
  // Never destroyed, since connections are drained after the static destructors.
  static const JobKey* const key = [] {
    if (forkStatus != 0) throw std::bad_alloc();
    auto read = std::make_unique<JobKey>(JobKey::fromSettings(settings()));
    // libgcrypt's first X25519 must run alone, and the plugin's lock for that is not ours.
    read->publicKey();
    return read.release();
  }();
  return *key;
}

void warnOnce(const std::string& subject, const std::string& cause, const std::string& peer) noexcept {
  try {
    const std::lock_guard lock(warningsMutex);
    static auto& logged = *new std::map<std::string, std::set<std::string>>;
    const std::string kind = withoutNumbers(cause);
    if (logged.size() >= kMostCauses && !logged.contains(kind)) return;
    if (std::set<std::string>& peers = logged[kind]; peers.size() >= kPeersPerCause || !peers.insert(peer).second)
      return;
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): better twice than never
  }
  logWarning(subject, ": ", cause);
}

}  // namespace hushring::guard
