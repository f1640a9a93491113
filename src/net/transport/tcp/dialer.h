// Opening a TCP connection at our own pace. The kernel doubles its wait after each lost SYN, so by itself it would find
// the end of an outage up to twice as late.
#pragma once

#include <chrono>

#include "net/transport/tcp/socket.h"

namespace hushring {

inline std::chrono::milliseconds redialPeriod(std::chrono::milliseconds timeout) {
  return std::min(timeout / 8, std::chrono::milliseconds(1000));
}

// How long one step of connecting may take: an outage of nearly the time-out, and the attempt that follows it.
inline std::chrono::milliseconds stepLimit(std::chrono::milliseconds timeout) {
  return timeout + 2 * redialPeriod(timeout);
}

// Never blocks, and never gives up.
class Dialer {
 public:
  Dialer(const Address& address, std::chrono::milliseconds timeout);
  Dialer(const Dialer&) = delete;
  ~Dialer();

  // A connected socket, or null. After giving one it dials again, following a short pause.
  std::unique_ptr<Socket> poll();

  const Address& address() const { return address_; }
  // The errno of the latest attempt to fail since the last such call, or 0.
  int takeFailure() { return std::exchange(failure_, 0); }

 private:
  using Clock = std::chrono::steady_clock;

  std::unique_ptr<Socket> collect();
  void pause();

  const Address address_;
  const std::chrono::milliseconds period_;
  std::unique_ptr<Socket> first_, latest_;  // the first stays, since a round trip may be longer than the period
  Clock::time_point notBefore_;
  std::chrono::milliseconds pause_{1};
  int failure_ = 0;
};

// Closes a socket on which nothing was written, with a reset, so that the listener does not count it as a stranger.
void abandon(std::unique_ptr<Socket> socket) noexcept;

}  // namespace hushring
