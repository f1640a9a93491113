// The listener's side of one handshake. It runs in the background, since NCCL's ranks all connect before they accept.
#pragma once

#include <list>

#include "base/awake_timer.h"
#include "guard/core/handshake.h"
#include "guard/core/listener.h"

namespace hushring::guard {

class Responder : public Source {
 public:
  Responder(std::weak_ptr<Listener> listener, Descriptor tcp, const Names& names, bool anyAddress);

  void start() override;
  void onEvents(Side side, uint32_t events) override;
  void advance() override;
  void fail(const Error& cause) override;

  // Drops the handshake that is likeliest a stranger's. A real caller dials again.
  static void evictOne();
  static void turnAwayAllOf(const Listener& listener);

 private:
  void hear();
  void admit();
  void turnAway(Answer answer);
  void leave();

  std::weak_ptr<Listener> listener_;
  Descriptor tcp_;
  Names names_;
  Handshake handshake_;
  AwakeTimer limit_;
  std::optional<std::list<Responder*>::iterator> place_;
};

}  // namespace hushring::guard
