// One end of a connection over verbs, as the channel sees it. docs/reference/protocol.md says what the messages hold.
#pragma once

#include <optional>
#include <vector>

#include "net/transport/device_staging.h"

namespace hushring {

// One queue pair carries short messages both ways: heads from the sender, and credits from the receiver. Each rail has
// another for bodies, which take the rails in turn. The fabric can do nothing but fill buffers that were posted, so the
// caller must send only what the peer has room for. No call blocks, and one thread calls at a time.
class QueuePairs {
 public:
  // The most heads, and the most bodies, that are under way.
  static constexpr unsigned kWindow = 8;
  // A set of rails, with a bit for each. The first carries the short messages too, and is always in it.
  using RailSet = uint8_t;

  virtual ~QueuePairs() = default;

  // The first byte of an address is the number of the first rail's NIC.
  virtual std::vector<uint8_t> address() const = 0;
  // Throws if the first rail has no path to the peer. Any other just fails the trial.
  virtual void meet(ConstBytes address) = 0;

  // The sender's, once the receiver has met it: a message of full packets on each queue pair of these rails. The
  // receiver's NIC answers, so its process need not poll.
  virtual void startTrial(RailSet rails) = 0;
  struct Trial {
    RailSet pending = 0, passed = 0;
  };
  virtual Trial pollTrial() = 0;
  // As in "from mlx5_0:1 to 10.0.0.7", for errors.
  virtual std::string describeRail(unsigned rail) const = 0;
  // Both ends drop the other rails, before the calls below.
  virtual void keepRails(RailSet rails) = 0;

  // Bodies, and what follows a header, must lie in memory that was admitted. It outlives the fabric.
  virtual void admit(Bytes staging) = 0;
  virtual void admitDevice(const DeviceStaging& staging) = 0;
  // Whether every rail has taken the device's staging.
  virtual bool reachesDevice() const = 0;

  // Collects what the NICs have finished. Only this changes what the queries below answer.
  virtual void poll() noexcept = 0;
  // Throws the first error. No other call does, so that what arrived before it can still be read.
  virtual void requireIntact() const = 0;
  // A count that grows with every transfer that ends, and whether any send has yet to be acknowledged.
  virtual uint64_t completions() const = 0;
  virtual bool awaitsAcknowledgement() const = 0;

  virtual bool canSendShort() const = 0;
  // The header is copied. The rest is read where it lies, until the message is acknowledged.
  virtual void sendShort(ConstBytes header, Bytes rest) noexcept = 0;
  virtual uint64_t shortsAcknowledged() const = 0;
  // The oldest that has arrived. Popping it posts its buffer again.
  virtual std::optional<ConstBytes> peekShort() const = 0;
  virtual void popShort() noexcept = 0;

  // Sends the buffer, or posts it for a message of at most its size. At most kWindow may be started and not popped.
  virtual void startBody(Bytes buffer) noexcept = 0;
  // The oldest's size, once it is acknowledged, or has arrived and is visible to whoever opens it.
  virtual std::optional<size_t> peekBody() const = 0;
  virtual void popBody() noexcept = 0;

  // Ends all transfers for good. Returns false if a NIC may still write to a posted buffer.
  virtual bool stop() noexcept = 0;
};

}  // namespace hushring
