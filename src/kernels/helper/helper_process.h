// The plugin's end of one copy helper: its socket, and the host memory that the two share.
#pragma once

#include <chrono>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "base/file.h"
#include "base/pages.h"
#include "base/thread.h"
#include "kernels/helper/orders.h"

namespace hushring::helper {

// Safe from any thread, and makes no CUDA call. The helper ends with this object, or with the process.
class HelperProcess {
 public:
  // Returns while the helper is still starting. It has `timeout` for each order, and at least a minute to start.
  HelperProcess(const std::string& program, ConstBytes gpuUuid, std::chrono::milliseconds timeout);

  // Throws, with the cause, unless the helper has a context on the GPU. Call it before the first order.
  void awaitStart();
  pid_t id() const { return id_; }
  bool inherited() const { return mark_.inherited(); }
  Bytes shared() const { return bytesOf(shared_).first(kSharedBytes); }

  // Returns the reply's value, or throws its error. A helper that has died or is overdue is lost: it has then been
  // killed, so that it writes nothing later, and every further order throws the same.
  uint64_t ask(const Order& order, int descriptor = -1);

 private:
  void send(const Order& order, int descriptor);
  uint64_t receive(std::chrono::milliseconds timeout);
  bool hasEnded(int milliseconds) const;
  void terminate() const;
  [[noreturn]] void lose(const std::string& how);

  const ForkMark mark_;
  const std::chrono::milliseconds timeout_;
  Descriptor file_;  // never to be duplicated: closing a copy would release the lock that keeps the helper alive
  Pages shared_;
  Descriptor socket_;
  pid_t id_ = 0;
  Descriptor pidfd_;
  std::mutex mutex_;
  std::optional<Error> lost_;
};

}  // namespace hushring::helper
