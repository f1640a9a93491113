#include "kernels/escort/watchdog.h"

#include <algorithm>

#include "base/counters.h"
#include "base/stats.h"

namespace hushring::escort {

namespace {

// However short the time-out, a worker gets half a second to start.
constexpr uint64_t kLeastTicks = 20;

}  // namespace

Watchdog::Watchdog(Escort& escort, std::chrono::milliseconds timeout)
    : escort_(escort), timeout_(timeout), limitTicks_(std::max<uint64_t>(timeout / Escort::kTick, kLeastTicks)) {}

bool Watchdog::tick() noexcept {
  const bool workersWait = escort_.tick();
  if (escort_.failed()) return workersWait;

  const MailboxActivity mailbox = escort_.cuda().activity();
  const bool awaited = mailbox.tickets > 0 && !mailbox.idle(), taken = mailbox.finished < mailbox.claimed;
  const uint64_t progress = mailbox.claimed + mailbox.finished;
  const bool stalled = awaited && progress == progress_ && (taken || !escort_.hasHelper());
  stalledTicks_ = stalled ? stalledTicks_ + 1 : 0;
  progress_ = progress;
  if (stalledTicks_ >= limitTicks_) {
    report(taken ? "a worker has taken a job and not finished it"
                 : "jobs wait, and no worker runs on the GPU to take them");
  }
  return workersWait || awaited;
}

void Watchdog::report(const char* what) noexcept {
  count(Counter::kStalls);
  try {
    throw Error(Error::kSystem, "stalled for ", std::chrono::duration<double>(timeout_).count(),
                " s (HUSHRING_TIMEOUT): ", what);
  } catch (...) {
    escort_.fail(currentError());
  }
  writeStatsFile();  // a stalled process is usually killed
}

}  // namespace hushring::escort
