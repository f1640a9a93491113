// What the guard's core has once in each process.
#pragma once

#include <system_error>

#include "crypto/job_key.h"
#include "guard/core_interface.h"

namespace hushring::guard {

// Keeps the first host that it is given.
void setHost(const Host& host);
const Host& host();
// The core must not call the wrapped names, which would lead back to it.
inline const SocketCalls& libc() { return host().libc; }

// Read at the first call that succeeds.
const JobKey& jobKey();

// Logs "SUBJECT: CAUSE". A cause is logged once for each peer, and for a few peers only, as strangers can be many.
void warnOnce(const std::string& subject, const std::string& cause, const std::string& peer = {}) noexcept;

// For the result of a system call: the caller of the guard gets the errno.
template <class Result>
Result checked(Result result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

}  // namespace hushring::guard
