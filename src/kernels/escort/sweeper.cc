#include "kernels/escort/sweeper.h"

#include "base/counters.h"

namespace hushring::escort {

void Sweeper::look(const MailboxActivity& mailbox) {
  // A worker that is busy with one job looks for another before it leaves.
  if (!mailbox.waiting() || mailbox.finished < mailbox.claimed) return;
  const bool overdue = untaken_ == mailbox.claimed || !escort_.workerExpected();
  untaken_ = mailbox.claimed;
  if (overdue && !escort_.cuda().sweeping() && escort_.cuda().launchSweeper()) count(Counter::kSweeperLaunches);
}

}  // namespace hushring::escort
