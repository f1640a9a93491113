// Messages in order, one way, between two ranks: sealed over the network, or through shared memory within a node.
#pragma once

#include <chrono>
#include <optional>

#include "net/channel/channel.h"

namespace hushring {

struct Message {
  uint8_t* data = nullptr;
  uint64_t bytes = 0;  // a receive's capacity
  bool onDevice = false;
  uint32_t tag = 0;  // a message with another tag than its receive's blocks the pipe for good
  // Set for HEAR's codewords, which are not sealed: where they lie, and how a reducer combines them.
  const MaskedMemory* masked = nullptr;
  DataType type{};
  ReduceOp op{};
};

// For one thread at a time. No call blocks.
class Pipe {
 public:
  virtual ~Pipe() = default;

  // Queues a send or a receive. False means not now.
  [[nodiscard]] virtual bool post(const Message& message) = 0;
  // The size of the oldest message, once that is done.
  virtual std::optional<uint64_t> poll() = 0;
  // Returns once nothing will touch a message's memory, and tells the peer if it can.
  virtual void abort(const Error& cause) = 0;

  // The control side of the pipe's connection, or null if it has none.
  virtual Control* control() = 0;
  // Whether the pipe is waiting for its peer, and has no connection that would show the peer's exit.
  virtual bool needsPeerMonitor() = 0;
  // Whether the peer has begun to connect, and so may have sent something before it went.
  virtual bool arriving() { return false; }
  // Call before the first post. See Channel::standBy.
  virtual void standBy() {}

  // False while what is posted need never arrive, so that the peer may leave.
  bool awaited = true;
};

}  // namespace hushring
