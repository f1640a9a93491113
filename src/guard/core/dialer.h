// A covered `connect`, from the TCP handshake until the listener has queued the connection.
#pragma once

#include "base/awake_timer.h"
#include "guard/core/handshake.h"
#include "guard/core/loop.h"

namespace hushring::guard {

class Dialer : public Source {
 public:
  // The TCP socket has begun to connect to the stand-in's peer. `filler` is that of its SocketPair.
  Dialer(Ends ends, size_t filler, bool anyAddress)
      : ends_(std::move(ends)), filler_(filler), anyAddress_(anyAddress) {}

  void start() override;
  void onEvents(Side side, uint32_t events) override;
  void advance() override;
  bool serve(Request request, bool first) override;
  void fail(const Error& cause) override;

 private:
  enum class Step { kConnecting, kShakingHands, kPausing, kFailed };

  bool holdsWrittenBytes() const;
  void greet();
  void hear(Handshake& handshake);
  void pause();
  void redial();
  void giveUp(int error);
  void warn(const char* outcome, const std::string& cause) const;

  Ends ends_;
  size_t filler_;
  bool anyAddress_;
  Step step_ = Step::kConnecting;
  std::optional<Handshake> handshake_;
  // From the first time that TCP connects. Until then the kernel's limits apply.
  std::optional<AwakeTimer> limit_;
  // The time until the next warning, redial or release of the socket, by the step.
  AwakeTimer stepTimer_{{}};
};

}  // namespace hushring::guard
