// Records over a fabric socket. A short record is one head. A longer one has its header in a head, and its segments in
// a body that is laid out as in staging, so that it moves between the two ends' slots without a copy.
#pragma once

#include "base/awake_timer.h"
#include "net/connection/control.h"
#include "net/transport/fabric.h"
#include "net/transport/stream.h"

namespace hushring {

// Each write must offer one whole record.
class MessageStream final : public Stream {
 public:
  // A fabric socket has no end of stream, so `control` says when the peer has gone. It must outlive all transfers.
  MessageStream(std::unique_ptr<FabricSocket> fabricSocket, const Control& control);

  size_t write(std::span<const iovec> parts) override;
  size_t read(std::span<const iovec> parts) override;
  bool writable() override { return true; }
  bool readable() override { return true; }

  bool copies() const override { return false; }
  void attach(Bytes staging) override;
  void attachDevice(const DeviceStaging& staging) override;
  bool reachesDevice() const override { return fabricSocket_->reachesDevice(); }
  bool setUp() override;
  size_t held() const override { return held_; }
  bool abandon() noexcept override { return fabricSocket_->stop(); }

 private:
  enum class Stage { kIdle, kWanted, kStarted };

  void compose(std::span<const iovec> parts);
  size_t readSome(std::span<const iovec> parts);
  bool takeHead();
  bool takeBody(std::span<const iovec> parts);
  void askForNextHead() noexcept;
  // Returns whether the part has been started, now or before.
  bool start(FabricSocket::Part part, Bytes buffer);
  Bytes bodyInStaging(std::span<const iovec> parts, size_t skip) const;
  bool onDevice(const void* address) const;
  Bytes spare();
  Bytes bodyInSpare();
  size_t wait();

  const std::unique_ptr<FabricSocket> fabricSocket_;
  const Control& control_;
  const Bytes headBuffer_;
  Bytes staging_, deviceStaging_, spare_;

  std::array<Stage, 2> stages_{};  // by part
  Bytes head_;                     // to be sent; or the stream's bytes in the last head that have not been read
  Bytes body_;
  size_t bodyBytes_ = 0, bodyRead_ = 0;  // of the stream, so without the gaps
  size_t held_ = 0;
  std::optional<Error> error_, laterError_;

  std::optional<AwakeTimer> sincePeerLeft_;
};

}  // namespace hushring
