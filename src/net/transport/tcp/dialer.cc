#include "net/transport/tcp/dialer.h"

#include <sys/socket.h>

#include <algorithm>

namespace hushring {
namespace {

constexpr std::chrono::milliseconds kLongestPause(100);

}  // namespace

Dialer::Dialer(const Address& address, std::chrono::milliseconds timeout)
    : address_(address), period_(redialPeriod(timeout)) {}

Dialer::~Dialer() {
  abandon(std::move(first_));
  abandon(std::move(latest_));
}

std::unique_ptr<Socket> Dialer::poll() {
  if (std::unique_ptr<Socket> socket = collect()) return socket;
  if (Clock::now() < notBefore_) return nullptr;
  abandon(std::move(latest_));
  (first_ ? latest_ : first_) = Socket::connect(address_);
  notBefore_ = Clock::now() + period_;
  return collect();
}

std::unique_ptr<Socket> Dialer::collect() {
  for (std::unique_ptr<Socket>* attempt : {&first_, &latest_}) {
    const int status = *attempt ? (*attempt)->connectStatus() : EINPROGRESS;
    if (status == EINPROGRESS) continue;
    std::unique_ptr<Socket> socket = std::move(*attempt);
    pause();
    if (status != 0) {
      failure_ = status;
      continue;
    }
    abandon(std::move(first_));
    abandon(std::move(latest_));
    return socket;
  }
  return nullptr;
}

void Dialer::pause() {
  pause_ = std::min({2 * pause_, kLongestPause, period_});
  notBefore_ = Clock::now() + pause_;
}

// Resets by connecting to AF_UNSPEC. SO_LINGER would not do, since a Socket's destructor sends a FIN first.
void abandon(std::unique_ptr<Socket> socket) noexcept {
  const sockaddr nowhere{.sa_family = AF_UNSPEC};
  if (socket) std::ignore = connect(socket->descriptor(), &nowhere, sizeof nowhere);
}

}  // namespace hushring
