#include "kernels/escort/sweeper.h"

#include "base/counters.h"

namespace hushring::escort {

void Sweeper::look(const MailboxActivity& mailbox) {
  // A worker that is busy with one job looks for another before it leaves.
  if (!mailbox.waiting() || mailbox.finished < mailbox.claimed) return;
  const Presence presence = escort_.presence();
  const bool seenBefore = untaken_ == mailbox.claimed;
  untaken_ = mailbox.claimed;
  if (presence == Presence::kRunning || (presence == Presence::kQueued && !seenBefore)) return;
  CudaCalls& cuda = escort_.cuda();
  if (!cuda.sweeping() && cuda.launchSweeper(escort_.blocks())) count(Counter::kSweeperLaunches);
}

}  // namespace hushring::escort
