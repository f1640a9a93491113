// A connection's control socket: keep-alives, the clean close, and the cause of a failure, in both directions.
//
// It is apart from the data sockets so that it is heard while they are full, and so that they carry bytes one way
// only: TCP would answer a keep-alive to a closed sender with a reset, and drop the data still in its buffer.
#pragma once

#include <atomic>
#include <optional>

#include "base/error.h"
#include "crypto/record.h"
#include "net/reactor.h"
#include "net/tcp/socket.h"

namespace hushring {

// Safe from any thread. The queries are single loads, for the data path.
class Control {
 public:
  struct Timeouts {
    Milliseconds ours, peers;
  };

  // `description` begins every error message, as in "connection to node7 pid 42 (10.0.0.7)".
  Control(Reactor& reactor, std::unique_ptr<Socket> socket, HeaderStream out, HeaderStream in, Timeouts timeouts,
          std::string description);
  // Tells the peer that the close is clean.
  ~Control();

  // A failure that is found in the background is logged at once, unless the owner says that it watches for itself.
  void keepQuiet() { quiet_ = true; }

  // Makes the first failure final and tells the peer. Returns that first failure.
  Error fail(const Error& cause);
  bool failed() const { return failed_.load(std::memory_order_acquire); }
  Error failure();

  // The peer has closed or gone. That is no failure until something is needed of it: what it sent may still arrive.
  bool peerLeft() const { return peerLeft_.load(std::memory_order_acquire); }
  // It left without a clean close.
  bool peerDied();
  // The peer's own words, if its abort is the failure.
  std::optional<std::string> peerReport();
  // To be called when a data socket broke with `symptom`, or the peer has left: the best account of why.
  Error explain(const Error& symptom);

  // Keep-alives say how much has been written to the data sockets, which lets the receiver tell loss from idleness.
  void setBytesSent(uint64_t total) { bytesSent_.store(total, std::memory_order_relaxed); }
  uint64_t peerBytesSent() const { return peerBytesSent_.load(std::memory_order_relaxed); }

  // A coarse clock that stands still while this process is stopped.
  Milliseconds age() const { return age_.load(std::memory_order_relaxed); }
  Milliseconds timeout() const { return timeouts_.ours; }

 private:
  static constexpr size_t kRecordBytes = 256;
  using Record = std::array<uint8_t, kRecordBytes>;

  // All under the mutex.
  void send(RecordKind kind, std::string_view text = {}) noexcept;
  void receive();
  void handle(const Header& header);
  void settle(const Error& cause, bool tellPeer);
  void tick(Milliseconds elapsed);
  template <class Step>
  void inBackground(Step step);

  Reactor& reactor_;
  const std::unique_ptr<Socket> socket_;
  const Timeouts timeouts_;
  const std::string description_;

  std::mutex mutex_;
  HeaderStream out_, in_;
  Record incoming_{};
  size_t incomingBytes_ = 0;
  bool canSend_ = true, peerClosed_ = false;
  Milliseconds sinceHeard_{}, sinceSent_{};
  std::optional<Error> failure_;
  std::optional<std::string> peerReport_;

  std::atomic<bool> quiet_ = false, failed_ = false, peerLeft_ = false;
  std::atomic<uint64_t> bytesSent_ = 0, peerBytesSent_ = 0;
  std::atomic<Milliseconds> age_{};

  std::optional<Reactor::Watch> watch_;
};

// How long after a peer has gone its last bytes, or the news of why, may still be on their way.
inline Milliseconds graceFor(Milliseconds timeout) { return std::min(timeout / 4, Milliseconds(1000)); }

// "1.5 s (HUSHRING_TIMEOUT)"
std::string describeTimeout(Milliseconds timeout);

}  // namespace hushring
