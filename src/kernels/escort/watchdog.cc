#include "kernels/escort/watchdog.h"

#include <algorithm>

#include "base/counters.h"

namespace hushring::escort {

// A job may have to wait for a rescue, so the limit is at least twice as long as one takes.
Watchdog::Watchdog(Escort& escort, std::chrono::milliseconds timeout)
    : escort_(escort), timeout_(timeout), limitTicks_(std::max<uint64_t>(timeout / kTick, 2 * Escort::kRescueTicks)) {}

bool Watchdog::tick() noexcept {
  const Escort::Inspection commStates = escort_.inspect();
  if (escort_.failed()) return commStates.busy;

  const MailboxActivity mailbox = escort_.cuda().activity();
  const uint64_t progress = mailbox.claimed + mailbox.finished;
  stalledTicks_ = mailbox.idle() || progress != progress_ ? 0 : stalledTicks_ + 1;
  progress_ = progress;

  if (commStates.exposedTicks >= limitTicks_) {
    report("another thread's CUDA call, such as cudaFree, waits for NCCL's kernel and keeps its worker from launching");
  } else if (stalledTicks_ >= limitTicks_) {
    report(mailbox.claimed == mailbox.finished ? "jobs wait, and no worker runs on the GPU to take them"
                                               : "a worker has taken a job and not finished it");
  }
  // While its launch is blocked, the sweeper's thread could not tell us of a new job.
  return commStates.busy || !mailbox.idle() || escort_.cuda().sweeping();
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
