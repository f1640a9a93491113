#include "tune/plain_bootstrap.h"

#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/error.h"
#include "net/transport/tcp/routing.h"

namespace hushring::tuning {
namespace {

constexpr Timeout kForever{-1};

// A slow rank may be silent for long, so only the kernel's probes can tell it from a dead machine. Together the probes
// outlast the time-out.
void keepAlive(const Socket& socket, Timeout timeout) {
  const int on = 1, seconds = static_cast<int>(std::clamp<int64_t>(timeout / std::chrono::seconds(8), 10, 60));
  const int probes = static_cast<int>(std::clamp<int64_t>(timeout / std::chrono::seconds(seconds) + 2, 9, 127));
  setsockopt(socket.descriptor(), IPPROTO_TCP, TCP_KEEPCNT, &probes, sizeof probes);
  setsockopt(socket.descriptor(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  for (const int option : {TCP_KEEPIDLE, TCP_KEEPINTVL}) {
    setsockopt(socket.descriptor(), IPPROTO_TCP, option, &seconds, sizeof seconds);
  }
}

}  // namespace

PlainBootstrap::PlainBootstrap(std::string_view purpose, unsigned size, ListeningSocket listening, Timeout timeout)
    : rank_(0), size_(size), sockets_(size - 1) {
  const std::string where = listening.address().text();
  PlainAcceptor acceptor(std::move(listening), asBytes(purpose));
  for (unsigned present = 1; present < size; ++present) {
    std::optional<PlainAcceptor::Accepted> accepted = acceptor.admit(timeout);
    if (!accepted) {
      throw Error(Error::kRemote, "only ", present, " of ", size, " ranks came to ", where, " within HUSHRING_TIMEOUT");
    }
    const uint32_t theirSize = accepted->number >> 32, rank = accepted->number;
    if (theirSize != size || rank == 0 || rank >= size || sockets_[rank - 1]) {
      throw Error(Error::kUsage, accepted->socket->peer().host(), " came as rank ", rank, " of ", theirSize,
                  ", which is not a free place among ", size, " ranks");
    }
    keepAlive(*accepted->socket, timeout);
    sockets_[rank - 1] = std::move(accepted->socket);
  }
  for (const auto& socket : sockets_) writeFully(*socket, asBytes(purpose), timeout);
}

PlainBootstrap::PlainBootstrap(std::string_view purpose, unsigned size, unsigned rank, const Address& root,
                               Timeout timeout)
    : rank_(rank), size_(size) {
  Socket& socket = *sockets_.emplace_back(connectWithin(root, timeout));
  keepAlive(socket, timeout);
  PlainAcceptor::sendGreeting(socket, asBytes(purpose), uint64_t{size} << 32 | rank, timeout);
  std::vector<uint8_t> welcome(purpose.size());
  readFully(socket, welcome, 3 * timeout);  // rank 0 gives up first, and says who is missing
  if (asText(welcome) != purpose) throw Error(Error::kRemote, root.text(), " is not ", purpose);
}

// A rank on another machine than rank 0's uses the interface toward rank 0. Ranks on rank 0's machine use the interface
// toward the first such rank.
std::vector<Interface> PlainBootstrap::interfaces() {
  std::optional<Interface> way;
  if (rank_ > 0 && !isOwnAddress(sockets_[0]->peer())) way = interfaceToward(sockets_[0]->peer());
  for (const std::optional<Address>& other : allGather(way ? std::optional(way->address) : std::nullopt)) {
    if (!way && other) way = interfaceToward(*other);
  }
  return way ? std::vector{*way} : configuredInterfaces();
}

void PlainBootstrap::share(Bytes all) {
  const size_t each = all.size() / size_;
  if (rank_ > 0) {
    writeFully(*sockets_[0], all.subspan(rank_ * each, each), kForever);
    readFully(*sockets_[0], all, kForever);
    return;
  }
  for (size_t rank = 1; rank < size_; ++rank) readFully(*sockets_[rank - 1], all.subspan(rank * each, each), kForever);
  for (const auto& socket : sockets_) writeFully(*socket, all, kForever);
}

}  // namespace hushring::tuning
