// A covered listener. Its stand-in is a queue of connections whose callers have proved that they hold the key.
#pragma once

#include <deque>

#include "guard/core/loop.h"
#include "guard/core/records.h"

namespace hushring::guard {

// Each message of the queue is one of these, with a descriptor unless it is an error.
struct Accepted {
  Names names;
  bool sealed;  // else the descriptor is the TCP socket itself
  int error;
};

class Listener : public Source, public std::enable_shared_from_this<Listener> {
 public:
  Listener(Ends ends, ListenerRules rules) : ends_(std::move(ends)), rules_(rules) {}

  void start() override;
  void onEvents(Side side, uint32_t events) override;
  void advance() override;
  bool serve(Request request, bool first) override;
  void fail(const Error& cause) override;

  // Also notices that the program has just closed its stand-in.
  bool open();
  void enqueue(Descriptor descriptor, const Accepted& accepted);
  void noteLostOpening();

 private:
  Descriptor acceptOne() const;
  void take(Descriptor tcp);
  void passOnQueued();
  void close();

  Ends ends_;
  ListenerRules rules_;
  bool closed_ = false;
  std::deque<std::pair<Descriptor, Accepted>> overflow_;  // what the stand-in has no room for yet
};

// The program's side of the queue, which blocks as the stand-in does. Gives a descriptor, or -1 with errno set.
int takeFromQueue(int standIn, Accepted& accepted);

}  // namespace hushring::guard
