// A forwarder on loopback that lets a test change, hold back or record what passes.
#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "net/transport/tcp/socket.h"

namespace hushring::testing {

class Relay {
 public:
  struct Passing {
    size_t socket;  // in order of arrival: the control socket is 0
    bool toListener;
    size_t offset;               // in that direction of that socket, before any change
    std::vector<uint8_t> bytes;  // to be changed at will
    bool hangUp = false;         // once these are delivered

    bool covers(size_t position) const { return position >= offset && position < offset + bytes.size(); }
  };
  // Runs on the relay's thread.
  using Meddler = std::function<void(Passing&)>;

  Relay(const Address& target, Meddler meddler);
  ~Relay();

  const Address& address() const { return listening_.address(); }

 private:
  struct Pair;

  void run();
  bool forward(Pair& pair, size_t index, bool toListener);

  Address target_;
  Meddler meddler_;
  ListeningSocket listening_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace hushring::testing
