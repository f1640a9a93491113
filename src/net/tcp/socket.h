// Non-blocking TCP sockets.
#pragma once

#include <memory>

#include "base/file.h"
#include "base/settings.h"
#include "net/stream.h"
#include "net/tcp/address.h"

namespace hushring {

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
