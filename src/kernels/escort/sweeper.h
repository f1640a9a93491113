// Launches a worker for jobs that no escort takes: a sender's kernel often ends before NCCL's proxy posts the send.
#pragma once

#include "kernels/escort/escort.h"

namespace hushring::escort {

class Sweeper {
 public:
  explicit Sweeper(Escort& escort) : escort_(escort) {}

  // Launches at once if no worker is running or queued, and for a queued one when the previous call saw the same job
  // unclaimed. The launch may block, as behind another thread's cudaFree.
  void look(const MailboxActivity& mailbox);

 private:
  Escort& escort_;
  std::optional<uint64_t> untaken_;
};

}  // namespace hushring::escort
