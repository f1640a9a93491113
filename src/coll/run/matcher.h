// The tagged messages of one lane, which receives choose by tag and sender instead of taking them in order.
#pragma once

#include <list>

#include "coll/group/group.h"
#include "coll/group/shared_pipe.h"
#include "coll/run/operation.h"

namespace hushring {

// Each message follows an envelope with its tag and size. It stays in its pipe until a receive takes it, or until a
// receive needs what may be behind it. Only then is it copied aside. For one thread at a time.
class Matcher {
 public:
  static constexpr uint64_t kMostHeldBytes = uint64_t{4} << 30;

  Matcher(Group& group, uint16_t lane) : group_(group), lane_(lane) {}

  void add(Operation& operation) noexcept { arrivals_.push(operation); }
  // Moves the operations that have ended to `ended`. After an exception, stop the group's pipes and call abandon.
  void advance(Operation::Queue& ended);
  // Moves every operation to `ended`.
  void abandon(Operation::Queue& ended) noexcept;

 private:
  using Queue = Operation::Queue;
  using Envelope = std::array<uint8_t, 16>;

  // One message's way through a pipe.
  struct Step {
    bool posted = false;
    // Returns the message's size once it is through, and is then ready for the next.
    std::optional<uint64_t> advance(Pipe& pipe, const Message& message);
  };
  struct Outbound {
    Queue sends;
    Envelope envelope{};
    bool announced = false;
    Step step;
  };
  struct Held {
    uint32_t source = 0;
    uint64_t tag = 0, bytes = 0;
    std::unique_ptr<uint8_t[]> data;  // null until it is being copied aside
  };
  struct Inbound {
    Pipe* pipe = nullptr;
    size_t receives = 0;  // unmatched ones that name this peer
    Envelope envelope{};
    std::optional<Held> next;  // the message whose envelope has come
    Operation* receive = nullptr;
    Step step;
    std::optional<Error> left;  // why no more will come
  };
  struct Delivery {
    Operation* receive;
    Held message;
    Step out, in;
    bool sent = false;
  };

  void admitReceive(Operation& receive);
  // Takes the oldest unmatched receive that fits.
  Operation* match(const Held& message);
  void send(uint32_t peer, Outbound& outbound, Queue& ended);
  // These return whether another call might get further.
  bool readEnvelope(uint32_t peer, Inbound& inbound);
  bool readMessage(Inbound& inbound, Queue& ended);
  bool deliverHeld(Queue& ended);

  Group& group_;
  const uint16_t lane_;
  Queue arrivals_, unmatched_;
  size_t receivesFromAny_ = 0;  // unmatched ones
  std::map<uint32_t, Outbound> outbound_;
  std::map<uint32_t, Inbound> inbound_;
  std::list<Held> held_;
  std::list<Delivery> deliveries_;
  uint64_t heldBytes_ = 0;
  // A pipe to this rank itself, which copies a held message to the host or the GPU without blocking.
  std::optional<SharedPipe> copyOut_, copyIn_;
};

}  // namespace hushring
