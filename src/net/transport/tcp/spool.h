// The reading end of a data socket, which can take in what a closing sender's kernel still holds.
//
// The sender may then go, however late the receives are posted. Waiting for them instead would deadlock programs in
// which a receive comes only after the sender's close has returned.
#pragma once

#include <array>
#include <list>
#include <mutex>

#include "net/transport/tcp/socket.h"

namespace hushring {

class Spool final : public Stream {
 public:
  // For all of a process's spools together. Beyond it, a sender waits for the receives.
  static constexpr size_t kMaxBytes = 256 << 20;

  enum class State { kFilling, kFull, kComplete };

  explicit Spool(std::shared_ptr<Socket> socket) : socket_(std::move(socket)) {}
  ~Spool() override;

  size_t write(std::span<const iovec> parts) override { return socket_->write(parts); }
  size_t read(std::span<const iovec> parts) override;
  bool writable() override { return socket_->writable(); }
  bool readable() override;

  // Moves some of the socket's bytes to memory, unless the end of the stream has reached this machine. Safe beside the
  // calls above.
  State fill();

  int descriptor() const { return socket_->descriptor(); }

 private:
  struct Block {
    size_t begin = 0, end = 0;
    std::array<uint8_t, 64 << 10> bytes;
  };

  const std::shared_ptr<Socket> socket_;
  std::mutex mutex_;
  std::list<Block> blocks_;  // none is empty
};

}  // namespace hushring
