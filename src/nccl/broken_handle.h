// What a rank that cannot listen publishes in place of a handle. Had `listen` failed, NCCL would tell no peer, and
// they would wait for ever.
#pragma once

#include "base/bytes.h"
#include "base/error.h"

namespace hushring::nccl {

// Writes the host name and as much of the cause as fits.
void writeBrokenHandle(Bytes handle, const Error& cause);

// Throws if writeBrokenHandle wrote the handle. Like any handle it is not authenticated, so it can only stop a job.
void refuseBrokenHandle(ConstBytes handle);

}  // namespace hushring::nccl
