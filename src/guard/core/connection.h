// An established connection: seals what the program writes to its stand-in, and passes it what is authentic.
#pragma once

#include <sys/uio.h>

#include "base/awake_timer.h"
#include "base/stats.h"
#include "guard/core/loop.h"
#include "guard/core/records.h"

namespace hushring::guard {

// Memory that a connection holds only while bytes wait in it, so that idle ones cost little.
class Buffer {
 public:
  static constexpr size_t kPayloads = 8;
  static constexpr size_t kBytes = kPayloads * (kMaxPayloadBytes + kPayloadOverhead);

  Bytes waiting() const { return {memory_.get() + begin_, end_ - begin_}; }
  // Moves what waits to the front, and gives the rest.
  Bytes space();
  void produce(size_t bytes) { end_ += bytes; }
  void consume(size_t bytes) { begin_ += bytes; }
  void releaseIfEmpty();

 private:
  std::unique_ptr<uint8_t[]> memory_;
  size_t begin_ = 0, end_ = 0;
};

class Connection : public Source {
 public:
  // Our end must hold one byte that is not the program's, as it always will: see SocketPair::forConnection.
  // `lostOpening` is called if the connection breaks before a byte of the peer's has come.
  Connection(Ends ends, Streams streams, std::function<void()> lostOpening = {})
      : ends_(std::move(ends)), streams_(std::move(streams)), lostOpening_(std::move(lostOpening)) {}

  void start() override;
  void onEvents(Side side, uint32_t events) override;
  void advance() override;
  bool serve(Request request, bool first) override;
  void fail(const Error& cause) override;

 private:
  // Each of these two moves one buffer, and says whether it could move more.
  bool send();
  bool receive();

  bool programGone() const;
  size_t unread() const;
  size_t unacknowledged() const;
  void sealWritten(size_t bytes);
  RecordKind programsEnding() const;
  void stopSending();
  void openRecords();
  bool deliver();
  void breakOff(const std::string& cause);
  void watchForRoom();
  void finishIfOver();
  void warn(const std::string& cause) const;

  Ends ends_;
  Streams streams_;
  std::function<void()> lostOpening_;
  PeerTraffic* traffic_ = nullptr;  // from the start on

  // From the program to the peer.
  Buffer out_;
  bool written_ = true;         // the program may have written more
  uint32_t standInEvents_ = 0;  // all that have come
  bool tcpFull_ = false, watchingTcp_ = false;
  bool lastSealed_ = false, sendingStopped_ = false;

  // From the peer to the program.
  Buffer in_;
  std::array<iovec, 2 * Buffer::kPayloads> opened_{};  // payloads in `in_` that are yet to be delivered
  size_t firstOpened_ = 0, endOpened_ = 0;
  bool arrived_ = true;  // the TCP socket may have more
  bool tcpEnded_ = false;
  bool standInFull_ = false, watchingStandIn_ = false;
  std::optional<RecordKind> peersEnding_;  // kClose, or kAbort for any other end
  bool endingPassedOn_ = false;
  unsigned unwantedBatches_ = 0;  // that came after the program had closed

  // While the process exits or execs.
  size_t owed_ = 0;  // of what the program had written by then, the bytes still unsealed
  bool exiting_ = false;
  uint64_t sent_ = 0, lastProgress_ = 0;
  std::optional<AwakeTimer> stalled_;
};

}  // namespace hushring::guard
