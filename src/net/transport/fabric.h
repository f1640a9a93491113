// A transport that moves whole messages between registered buffers: UCX, or another NCCL net plugin.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/bytes.h"
#include "crypto/record.h"

namespace hushring {

inline bool liesIn(ConstBytes part, ConstBytes whole) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(whole.data());
  return offset < whole.size() && part.size() <= whole.size() - offset;
}

// One end of a one-way connection. No call blocks; one thread calls at a time. Errors are final.
class FabricSocket {
 public:
  // Messages come in two kinds: a short head, and after some heads a body. Both ends start them in the same order, have
  // at most one of each kind under way, and ask after the older first.
  enum Part { kHead, kBody };
  static constexpr size_t kMaxHeadBytes = 4 + kHeaderBytes + kTagBytes + 4096;
  static constexpr size_t kMaxBodyBytes = kMaxChunkSegments * kStagingSlotBytes - kSlotTagOffset;

  // Gives what has been sent a bounded time to leave.
  virtual ~FabricSocket() = default;

  // The two ends exchange addresses before anything else, and need not be connected by then.
  virtual std::vector<uint8_t> address() const = 0;
  virtual void meet(ConstBytes address) = 0;

  // A message must lie in memory that was passed to admit(), which must outlive the fabric, or that came from
  // allocate(). Neither may share a page with anything else.
  virtual void admit(Bytes memory) = 0;
  virtual Bytes allocate(size_t bytes) = 0;

  // Whether connecting and registering are deferred. If so, start() does them unless setUp() has returned true.
  virtual bool needsSetUp() const { return false; }
  virtual bool setUp() { return true; }
  // Whether a receive may be started that no message will answer.
  virtual bool receivesAhead() const { return true; }

  // Sends the buffer, or receives a message of at most its size. False means not now.
  [[nodiscard]] virtual bool start(Part part, Bytes buffer) = 0;
  // The message's size, once it is done.
  virtual std::optional<size_t> finish(Part part) = 0;

  // Stops all transfers within a bounded time. Returns false if a body may still be written to its buffer.
  virtual bool stop() noexcept = 0;
};

// It outlives its fabric sockets. Safe from any thread.
class Fabric {
 public:
  virtual ~Fabric() = default;

  // A fabric socket has one record in flight at a time, so several sockets are needed to hide the round trips.
  virtual unsigned socketsPerRail() const { return 2; }

  // `nic` counts the transport's NICs.
  virtual std::unique_ptr<FabricSocket> open(size_t nic, bool sending) = 0;
};

}  // namespace hushring
