// Non-blocking TCP sockets.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "base/file.h"
#include "base/settings.h"
#include "net/transport/stream.h"
#include "net/transport/tcp/address.h"

namespace hushring {

using Milliseconds = std::chrono::milliseconds;

class Socket final : public Stream {
 public:
  Socket(Descriptor descriptor, const Address& peer);
  ~Socket() override;

  // Only begins to connect.
  static std::unique_ptr<Socket> connect(const Address& peer);
  // 0 once connected, EINPROGRESS until then, or the errno of the failure.
  int connectStatus();

  size_t write(std::span<const iovec> parts) override;
  size_t read(std::span<const iovec> parts) override;
  bool writable() override;
  bool readable() override;

  size_t write(ConstBytes bytes);
  size_t read(Bytes bytes);

  // Has the kernel probe the peer's machine whenever the socket is idle, which also keeps firewalls from forgetting it,
  // and leaves it to the caller to give up on a silent peer.
  void keepAlive(Milliseconds timeout);
  static Milliseconds probeInterval(Milliseconds timeout);
  // The kernel's own limits apply again, as they must once nobody watches the socket.
  void endKeepAlive() noexcept;

  // A count of what has come from the peer's machine, probes and acknowledgements included. Nothing once the peer has
  // ended the stream, and always 0 where the kernel does not count.
  std::optional<uint32_t> segmentsReceived() const noexcept;
  // The bytes written that the peer's machine does not have yet. None once the connection has been reset.
  size_t unacknowledged() const noexcept;
  // The shortest that the kernel has measured, or zero.
  std::chrono::microseconds roundTrip() const noexcept;
  // Whether the end of the stream has arrived, though bytes before it may be unread.
  bool hungUp() const noexcept;
  void endWriting() noexcept;

  int descriptor() const { return descriptor_.get(); }
  const Address& peer() const { return peer_; }

 private:
  Descriptor descriptor_;
  Address peer_;
  int connectError_ = 0;
};

class ListeningSocket {
 public:
  ListeningSocket(const Address& host, PortRange ports);
  ListeningSocket(ListeningSocket&&) = default;
  ~ListeningSocket();

  // Null if nobody waits.
  std::unique_ptr<Socket> accept();

  int descriptor() const { return descriptor_.get(); }
  const Address& address() const { return address_; }

 private:
  bool tryPort(uint16_t port);

  Descriptor descriptor_;
  Address address_;
};

}  // namespace hushring
