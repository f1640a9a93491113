// Where NCCL's C meets our C++: its logger takes our messages, and exceptions become its result codes.
#pragma once

#include <atomic>

#include "base/error.h"
#include "base/nccl_abi.h"

namespace hushring::plugin {

void logThrough(nccl::Logger logger) noexcept;
// NCCL's logger, for a plugin that we load. Never null.
nccl::Logger currentLogger() noexcept;

// Logs the exception being handled, unless this thread has just logged the same.
nccl::Result reportCurrentError() noexcept;

template <class T>
T& objectAt(void* pointer) {
  if (!pointer) throw Error(Error::kUsage, "the plugin was handed a null object");
  return *static_cast<T*>(pointer);
}

template <class Body>
nccl::Result guarded(Body&& body) noexcept {
#ifndef __x86_64__  // where loads keep their order anyway
  // NCCL's proxy learns that the GPU has filled a buffer by volatile loads with no fence. Our loads of the buffer could
  // pass those, and seal what it held before.
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
  try {
    body();
    return nccl::Result::kSuccess;
  } catch (...) {
    return reportCurrentError();
  }
}

}  // namespace hushring::plugin
