// A connection's control socket: keep-alives, the clean close, and the cause of a failure, in both directions.
//
// It is separate from the data sockets so that it gets through while they are full, and so that they carry bytes one
// way only: TCP would answer a keep-alive to a closed sender with a reset, and drop the data still in its buffer.
#pragma once

#include <atomic>
#include <map>
#include <optional>

#include "base/error.h"
#include "crypto/record.h"
#include "net/connection/liveness.h"
#include "net/connection/reactor.h"
#include "net/transport/tcp/spool.h"

namespace hushring {

// Safe from any thread. The queries are single loads, for the data path.
class Control final : public Lingering::Connection {
 public:
  struct Timeouts {
    Milliseconds ours, peers;
  };
  // Empty over a fabric.
  struct DataSockets {
    std::vector<std::shared_ptr<Socket>> all;
    std::vector<std::shared_ptr<Spool>> spools;  // the same sockets, at the receiving end
  };

  // The end of a handle closes the connection cleanly, and does not block: see Lingering.
  struct Release {
    void operator()(Control* control) const noexcept { control->reactor_.lingering().release(*control); }
  };
  using Handle = std::unique_ptr<Control, Release>;

  // `description` begins every error message, as in "connection to node7 pid 42 (10.0.0.7)".
  Control(Reactor& reactor, std::unique_ptr<Socket> socket, DataSockets data, HeaderStream out, HeaderStream in,
          Timeouts timeouts, std::string description);
  // Hands the control to its reactor, which serves it from now on.
  static Handle start(std::unique_ptr<Control> control, const void* owner);

  // A failure that is found in the background is logged at once, unless the owner says that it watches for itself.
  void keepQuiet() { quiet_ = true; }
  // With this, a silent peer whose machine answers is named in a warning and is no failure.
  void waitForFrozenPeer(bool wait) { waitsForFrozen_.store(wait, std::memory_order_relaxed); }
  // To be called at every poll of something that needs the peer. Silence is no failure at other times.
  void await() { awaited_.store(true, std::memory_order_relaxed); }

  // Makes the first failure final and tells the peer. Returns that first failure.
  Error fail(const Error& cause);
  bool failed() const { return failed_.load(std::memory_order_acquire); }
  Error failure();

  // The peer has closed or gone. That is no failure until something is needed of it: what it sent may still arrive.
  bool peerLeft() const { return peerLeft_.load(std::memory_order_acquire); }
  // Whether the peer left without a clean close. A reset by the network looks the same.
  bool peerDied();
  // The peer's error message, if the failure is its Abort.
  std::optional<std::string> peerReport();
  // Returns the most specific known cause, after a data socket broke with `symptom` or the peer has left.
  Error explain(const Error& symptom);

  // Keep-alives say how much has been written to the data sockets, which lets the receiver tell loss from idleness.
  void setBytesSent(uint64_t total) { bytesSent_.store(total, std::memory_order_relaxed); }
  uint64_t peerBytesSent() const { return peerBytesSent_.load(std::memory_order_relaxed); }

  // A coarse clock that stands still while this process is stopped, and while the peer is silent.
  Milliseconds age() const { return age_.load(std::memory_order_relaxed); }
  Milliseconds timeout() const override { return timeouts_.ours; }
  // See Liveness.
  Milliseconds backOff() const { return backOff_.load(std::memory_order_relaxed); }
  bool overFabric() const { return data_.all.empty(); }
  std::chrono::microseconds roundTrip() const { return socket_->roundTrip(); }

  void leave() noexcept override;
  bool lingers() noexcept override;

 private:
  static constexpr size_t kRecordBytes = 256;
  using Record = std::array<uint8_t, kRecordBytes>;

  template <class Step>
  void inBackground(Step step);

  // All under the mutex.
  void send(RecordKind kind, std::string_view text = {}) noexcept;
  void receive();
  void handle(const Header& header);
  void record(const Error& cause);
  void settle(const Error& cause, bool tellPeer);
  void tick(Milliseconds elapsed);
  void judge(Liveness::Verdict verdict);
  void spool();
  bool dataUndelivered() const;

  Reactor& reactor_;
  const std::unique_ptr<Socket> socket_;
  const DataSockets data_;
  const Timeouts timeouts_;
  const std::string description_;

  std::mutex mutex_;
  HeaderStream out_, in_;
  Record incoming_{};
  size_t incomingBytes_ = 0;
  Liveness liveness_;
  Stall undelivered_;  // after our Close, while some socket gets no answer
  bool canSend_ = true, peerClosed_ = false, warned_ = false;
  bool left_ = false;     // we have sent our Close
  bool settled_ = false;  // it has failed, and nothing more is sent or read
  Milliseconds sinceSent_{};
  std::optional<Error> failure_;
  std::optional<std::string> peerReport_;

  std::atomic<bool> quiet_ = false, waitsForFrozen_ = false, awaited_ = false, failed_ = false, peerLeft_ = false;
  std::atomic<uint64_t> bytesSent_ = 0, peerBytesSent_ = 0;
  std::atomic<Milliseconds> age_{}, backOff_{};

  // Under the reactor's lock.
  std::optional<Reactor::Watch> watch_;
  std::map<const Spool*, Reactor::Watch> spoolWatches_;
  bool spooled_ = false;
};

// What is known when a peer has left without a clean close. It follows "the connection".
inline constexpr std::string_view kEndedUncleanly =
    "ended without a clean close: the peer's process has ended, or the network reset the connection";

// How long after a peer has gone its last bytes, or the news of why, may still be on their way.
inline Milliseconds graceFor(Milliseconds timeout) { return std::min(timeout / 4, Milliseconds(1000)); }

// "1.5 s (HUSHRING_TIMEOUT)"
std::string describeTimeout(Milliseconds timeout);

}  // namespace hushring
