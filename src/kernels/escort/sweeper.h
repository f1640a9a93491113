// Launches a worker for jobs that no escort takes: a sender's kernel often ends before NCCL's proxy posts the send.
#pragma once

#include "kernels/escort/escort.h"

namespace hushring::escort {

class Sweeper {
 public:
  explicit Sweeper(Escort& escort) : escort_(escort) {}

  // Launches at once if no worker is expected, else when the previous call saw the same job unclaimed. The launch may
  // block, but cannot deadlock: a thread that holds the driver's lock waits either for kernels that end unaided or for
  // NCCL's, whose own workers take the job.
  void look(const MailboxActivity& mailbox);

 private:
  Escort& escort_;
  std::optional<uint64_t> untaken_;
};

}  // namespace hushring::escort
