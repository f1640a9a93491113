// A sealed channel each way between two ranks of a tool.
#pragma once

#include "net/network.h"
#include "tune/plain_bootstrap.h"

namespace hushring::tuning {

class Duplex {
 public:
  // Every rank constructs one at the same time, and the ranks must name each other in pairs.
  Duplex(Network& network, Workspace& workspace, PlainBootstrap& ranks, unsigned peer);

  Channel& out() { return *out_; }
  Channel& in() { return *in_; }

  // These return when the message is done, and throw for one of another size.
  void send(ConstBytes bytes, const Region& region = kHost);
  void receive(Bytes bytes, const Region& region = kHost);

  // Sends `value` and returns the peer's, so it is a barrier too.
  template <class T>
  T exchange(T value) {
    T theirs = value;
    trade({reinterpret_cast<uint8_t*>(&value), sizeof value}, {reinterpret_cast<uint8_t*>(&theirs), sizeof theirs});
    return theirs;
  }

 private:
  static constexpr Region kHost{};

  // Both at once, since over some transports a send waits for its receive.
  void trade(Bytes ours, Bytes theirs);

  std::unique_ptr<Channel> out_, in_;
};

}  // namespace hushring::tuning
