// A transport that moves whole messages between registered buffers: verbs, UCX, or another NCCL net plugin.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/error.h"
#include "crypto/record.h"
#include "net/transport/queue_pairs.h"

namespace hushring {

// So much text travels with its header, and is copied.
inline constexpr size_t kMaxHeadText = 4096;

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
  static constexpr size_t kMaxHeadBytes = 4 + kHeaderBytes + kTagBytes + kMaxHeadText;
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
  // Once reachesDevice(), a body may lie there too. It is reported as received only when kernels can see it.
  virtual void admitDevice(const DeviceStaging& /*staging*/) {}
  virtual bool reachesDevice() const { return false; }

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

// It outlives all that it opens. Safe from any thread.
class Fabric {
 public:
  virtual ~Fabric() = default;

  // A fabric socket has one record in flight at a time, so several sockets are needed to hide the round trips.
  virtual unsigned socketsPerRail() const { return 2; }

  // In the rest, NICs have their numbers among the transport's.

  // Whether it is worth offering a GPU's memory.
  virtual bool takesDeviceMemory(size_t /*nic*/) const { return false; }

  // Verbs has queue pairs, with a rail on each of the NICs. The others have fabric sockets.
  virtual std::unique_ptr<FabricSocket> open(size_t /*nic*/, bool /*sending*/) {
    throw Error(Error::kInternal, "this fabric has no fabric sockets");
  }
  virtual std::unique_ptr<QueuePairs> openQueuePairs(std::span<const size_t> /*nics*/, bool /*sending*/) {
    throw Error(Error::kInternal, "this fabric has no queue pairs");
  }
};

}  // namespace hushring
