// Launches a worker for jobs that no escort takes: a sender's kernel often ends before NCCL's proxy posts the send.
#pragma once

#include "kernels/escort/escort.h"

namespace hushring::escort {

class Sweeper {
 public:
  explicit Sweeper(Escort& escort) : escort_(escort) {}

  // Launches at once if no worker can be on its way, else when the last look found the same job untaken.
  // The launch may block, and harmlessly: whoever holds the driver's lock waits for kernels that either end unaided
  // or are NCCL's, whose escorts take the job.
  void look(const MailboxActivity& mailbox);

 private:
  Escort& escort_;
  std::optional<uint64_t> untaken_;
};

}  // namespace hushring::escort
