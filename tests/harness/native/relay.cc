#include "harness/native/relay.h"

#include <sys/socket.h>

#include "base/error.h"

namespace hushring::testing {

struct Relay::Pair {
  struct Direction {
    std::vector<uint8_t> pending;
    size_t offset = 0;
    bool ended = false;
  };
  std::unique_ptr<Socket> sockets[2];  // towards the connector, and towards the listener
  Direction directions[2];
};

Relay::Relay(const Address& target, Meddler meddler)
    : target_(target), meddler_(std::move(meddler)), listening_(target, {}), thread_([this] { run(); }) {}

Relay::~Relay() {
  stopping_ = true;
  thread_.join();
}

void Relay::run() {
  std::vector<Pair> pairs;
  while (!stopping_) {
    if (auto accepted = listening_.accept()) pairs.push_back({{std::move(accepted), Socket::connect(target_)}});
    bool moved = false;
    for (size_t i = 0; i < pairs.size(); ++i) {
      for (const bool toListener : {true, false}) moved |= forward(pairs[i], i, toListener);
    }
    if (!moved) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

bool Relay::forward(Pair& pair, size_t index, bool toListener) {
  Pair::Direction& direction = pair.directions[toListener];
  Socket &from = *pair.sockets[!toListener], &to = *pair.sockets[toListener];
  try {
    if (direction.pending.empty() && !direction.ended && from.readable()) {
      Passing passing{index, toListener, direction.offset, std::vector<uint8_t>(64 << 10)};
      passing.bytes.resize(from.read(Bytes(passing.bytes)));
      direction.offset += passing.bytes.size();
      meddler_(passing);
      direction.pending = std::move(passing.bytes);
      direction.ended = passing.hangUp;
    }
    if (!direction.pending.empty()) {
      const size_t written = to.write(ConstBytes(direction.pending));
      direction.pending.erase(direction.pending.begin(), direction.pending.begin() + written);
      return written > 0;
    }
  } catch (const Error&) {
    direction.pending.clear();
    direction.ended = true;
  }
  if (direction.ended) shutdown(to.descriptor(), SHUT_WR);
  return false;
}

}  // namespace hushring::testing
