#include "guard/core/evidence.h"

#include <unistd.h>

#include "base/log.h"
#include "base/stats.h"
#include "base/text.h"
#include "base/thread.h"

namespace hushring::guard {
namespace {

// The guard starts before any engine, whose line says more. So it prints its own only once it has carried more than a
// job's set-up does, or at exit.
constexpr uint64_t kBytesBeforeSummary = 1 << 20;

std::atomic<pid_t> joined;
std::atomic<bool> holdsStore;
uint64_t payloadBytes;

void summarise() { printSummary(holdsStore); }

// Evidence is no reason to fail a socket.
template <class Step>
void orWarn(Step step) noexcept {
  try {
    step();
  } catch (const std::exception& error) {
    logWarning("the guard cannot report on this process: ", error.what());
  }
}

}  // namespace

void joinStats(const JobKey& key) noexcept {
  if (joined.exchange(getpid()) == getpid()) return;
  orWarn([&] {
    setStatsLabel("key_fingerprint", hex(key.fingerprint()));
    startStats(settings());
  });
}

void recordStats() noexcept {
  if (joined != getpid()) orWarn([] { startStats(settings()); });
  refreshStatsFile();
}

void reportAtExit() noexcept {
  summarise();
  endStats();
}

void noteStore() { holdsStore = true; }

void countPayload(std::atomic<uint64_t>& ofPeer, size_t bytes) {
  ofPeer.fetch_add(bytes, std::memory_order_relaxed);
  if (payloadBytes >= kBytesBeforeSummary) return;
  payloadBytes += bytes;
  // Printing waits for the loader's lock, whose holder may be waiting for this thread.
  if (payloadBytes >= kBytesBeforeSummary) orWarn([] { startThread("hushring-stats", summarise).detach(); });
}

}  // namespace hushring::guard
