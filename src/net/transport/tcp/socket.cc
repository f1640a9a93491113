#include "net/transport/tcp/socket.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/children.h"
#include "base/error.h"

namespace hushring {
namespace {

// For TCP_DEFER_ACCEPT: how long the kernel holds back a silent connection, so that it takes no descriptor.
constexpr int kSilentSeconds = 30;
// Firewalls forget a connection after some minutes without a packet.
constexpr std::chrono::seconds kShortestProbeInterval(1), kLongestProbeInterval(60);
constexpr int kMostProbes = 127;
// TCP_USER_TIMEOUT also ends a connection whose window stays full for this long, so it is set near its maximum.
constexpr Milliseconds kUserTimeout = std::chrono::days(20);

// The values of tcpi_state. The C library's header names them, but lacks the later fields of tcp_info.
enum TcpState : uint8_t { kEstablished = 1, kFinWait1 = 4, kFinWait2 = 5, kClosed = 7 };

Descriptor openSocket(const Address& address) {
  Descriptor descriptor = keptFromChildren(
      [&] { return socket(address.ipv6 ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!descriptor) throw Error(Error::kSystem, "cannot open a socket: ", describeErrno());
  return descriptor;
}

// A socket works without any of the options that we set, so a refusal is no error.
void setOption(const Descriptor& descriptor, int level, int name, int value) {
  setsockopt(descriptor.get(), level, name, &value, sizeof value);
}

bool ready(const Descriptor& descriptor, short event) {
  pollfd entry{descriptor.get(), event, 0};
  return poll(&entry, 1, 0) > 0;
}

tcp_info infoOf(const Descriptor& descriptor) {
  tcp_info info{.tcpi_state = kEstablished};
  socklen_t size = sizeof info;
  getsockopt(descriptor.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

size_t bytesMoved(ssize_t result) {
  if (result >= 0) return result;
  if (errno == EAGAIN || errno == EINTR) return 0;
  throw Error(Error::kRemote, describeErrno());
}

msghdr messageOf(std::span<const iovec> parts) {
  return {.msg_iov = const_cast<iovec*>(parts.data()), .msg_iovlen = parts.size()};
}

}  // namespace

Socket::Socket(Descriptor descriptor, const Address& peer) : descriptor_(std::move(descriptor)), peer_(peer) {
  setOption(descriptor_, IPPROTO_TCP, TCP_NODELAY, 1);
}

// Closing alone would tell the peer nothing while a forked child holds a copy of the descriptor.
Socket::~Socket() {
  endKeepAlive();
  shutdown(descriptor_.get(), SHUT_RDWR);
}

std::unique_ptr<Socket> Socket::connect(const Address& peer) {
  auto socket = std::make_unique<Socket>(openSocket(peer), peer);
  sockaddr_storage storage{};
  const socklen_t size = peer.to(storage);
  if (::connect(socket->descriptor(), reinterpret_cast<sockaddr*>(&storage), size) != 0 && errno != EINPROGRESS) {
    socket->connectError_ = errno;
  }
  return socket;
}

int Socket::connectStatus() {
  if (connectError_ != 0) return connectError_;
  if (!writable()) return EINPROGRESS;
  socklen_t size = sizeof connectError_;
  if (getsockopt(descriptor(), SOL_SOCKET, SO_ERROR, &connectError_, &size) != 0) connectError_ = errno;
  return connectError_;
}

size_t Socket::write(std::span<const iovec> parts) {
  if (parts.size() == 1) return bytesMoved(send(descriptor(), parts[0].iov_base, parts[0].iov_len, MSG_NOSIGNAL));
  const msghdr message = messageOf(parts);
  return bytesMoved(sendmsg(descriptor(), &message, MSG_NOSIGNAL));
}

size_t Socket::read(std::span<const iovec> parts) {
  msghdr message = messageOf(parts);
  const ssize_t result = parts.size() == 1 ? recv(descriptor(), parts[0].iov_base, parts[0].iov_len, 0)
                                           : recvmsg(descriptor(), &message, 0);
  if (result == 0) throw Error(Error::kRemote, "the stream ended");
  return bytesMoved(result);
}

size_t Socket::write(ConstBytes bytes) {
  const iovec part{const_cast<uint8_t*>(bytes.data()), bytes.size()};
  return write({&part, 1});
}

size_t Socket::read(Bytes bytes) {
  const iovec part{bytes.data(), bytes.size()};
  return read({&part, 1});
}

bool Socket::writable() { return ready(descriptor_, POLLOUT); }
bool Socket::readable() { return ready(descriptor_, POLLIN); }
bool Socket::hungUp() const noexcept { return ready(descriptor_, POLLRDHUP); }
void Socket::endWriting() noexcept { shutdown(descriptor(), SHUT_WR); }

Milliseconds Socket::probeInterval(Milliseconds timeout) {
  return std::clamp(std::chrono::floor<std::chrono::seconds>(timeout / 8), kShortestProbeInterval,
                    kLongestProbeInterval);
}

// TCP_RTO_MAX_MS would shorten the back-off, but the kernel gives up on a full window after a fixed number of
// unanswered probes, which would then come sooner.
void Socket::keepAlive(Milliseconds timeout) {
  const int seconds = static_cast<int>(probeInterval(timeout) / std::chrono::seconds(1));
  setOption(descriptor_, IPPROTO_TCP, TCP_KEEPIDLE, seconds);
  setOption(descriptor_, IPPROTO_TCP, TCP_KEEPINTVL, seconds);
  setOption(descriptor_, IPPROTO_TCP, TCP_KEEPCNT, kMostProbes);
  setOption(descriptor_, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(kUserTimeout.count()));
  setOption(descriptor_, SOL_SOCKET, SO_KEEPALIVE, 1);
}

void Socket::endKeepAlive() noexcept { setOption(descriptor_, IPPROTO_TCP, TCP_USER_TIMEOUT, 0); }

std::optional<uint32_t> Socket::segmentsReceived() const noexcept {
  const tcp_info info = infoOf(descriptor_);
  const bool open = info.tcpi_state == kEstablished || info.tcpi_state == kFinWait1 || info.tcpi_state == kFinWait2;
  return open ? std::optional(info.tcpi_segs_in) : std::nullopt;
}

std::chrono::microseconds Socket::roundTrip() const noexcept {
  const uint32_t least = infoOf(descriptor_).tcpi_min_rtt;
  return std::chrono::microseconds(least == UINT32_MAX ? 0 : least);
}

size_t Socket::unacknowledged() const noexcept {
  int bytes = 0;
  ioctl(descriptor(), SIOCOUTQ, &bytes);
  return bytes > 0 && infoOf(descriptor_).tcpi_state != kClosed ? bytes : 0;
}

ListeningSocket::ListeningSocket(const Address& host, PortRange ports) : address_(host) {
  for (unsigned port = ports.first; port <= ports.last; ++port) {
    if (tryPort(port)) return;
  }
  if (host.port) throw Error(Error::kSystem, "cannot listen on ", host.text(), ": the port is in use");
  throw Error(Error::kSystem, "cannot listen on ", host.host(), ": every port",
              ports.first ? concat(" of HUSHRING_PORTS=", ports.first, '-', ports.last) : "", " is in use");
}

ListeningSocket::~ListeningSocket() { shutdown(descriptor(), SHUT_RDWR); }  // as for Socket

bool ListeningSocket::tryPort(uint16_t port) {
  descriptor_ = openSocket(address_);
  if (port != 0) setOption(descriptor_, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address_.ipv6) setOption(descriptor_, IPPROTO_IPV6, IPV6_V6ONLY, 0);  // whatever net.ipv6.bindv6only says
  setOption(descriptor_, IPPROTO_TCP, TCP_DEFER_ACCEPT, kSilentSeconds);
  address_.port = port;
  sockaddr_storage storage{};
  socklen_t size = address_.to(storage);
  auto* raw = reinterpret_cast<sockaddr*>(&storage);
  if (bind(descriptor(), raw, size) != 0 || listen(descriptor(), SOMAXCONN) != 0 ||
      getsockname(descriptor(), raw, &size) != 0) {
    const int number = errno;
    if (number == EADDRINUSE) return false;
    throw Error(Error::kSystem, "cannot listen on ", address_.text(), ": ", describeErrno(number));
  }
  address_ = Address::from(*raw).value_or(address_);
  return true;
}

std::unique_ptr<Socket> ListeningSocket::accept() {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* raw = reinterpret_cast<sockaddr*>(&storage);
  Descriptor accepted =
      keptFromChildren([&] { return accept4(descriptor(), raw, &size, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (accepted) return std::make_unique<Socket>(std::move(accepted), Address::from(*raw).value_or(Address()));
  // Anything else is the trouble of one connection, which has gone.
  if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
    throw Error(Error::kSystem, "cannot accept a connection: ", describeErrno());
  }
  return nullptr;
}

}  // namespace hushring
