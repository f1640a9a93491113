#include "coll/run/matcher.h"

#include <algorithm>

namespace hushring {
namespace {

constexpr uint64_t kBytesToHoldOne = 128;  // so that empty messages reach the limit too

bool fits(const Operation& receive, uint32_t source, uint64_t tag) {
  return receive.tag == tag && (receive.fromAnyPeer || receive.route.peer == source);
}

bool isReady(const Operation& operation) { return !operation.ready || operation.ready(); }

void requireRoom(const Operation& receive, uint32_t source, uint64_t bytes) {
  if (bytes <= receive.message.bytes) return;
  throw Error(Error::kUsage, "rank ", source, ": a message of ", bytes, " bytes is larger than its receive of ",
              receive.message.bytes);
}

void noteArrival(Operation& receive, uint32_t source, uint64_t bytes) {
  receive.bytes = bytes;
  if (receive.source) *receive.source = static_cast<int>(source);
}

std::shared_ptr<uint8_t> newRing() {
  constexpr size_t kBytes = SharedPipe::kHeaderBytes + SharedPipe::kCollectiveCapacity;
  struct alignas(SharedPipe::kHeaderBytes) Pages : std::array<uint8_t, kBytes> {};
  const auto pages = std::make_shared<Pages>();
  return {pages, pages->data()};
}

}  // namespace

std::optional<uint64_t> Matcher::Step::advance(Pipe& pipe, const Message& message) {
  posted = posted || pipe.post(message);
  const std::optional<uint64_t> bytes = pipe.poll();
  if (bytes) posted = false;
  return bytes;
}

// An operation is always where abandon() finds it, whatever throws.
void Matcher::advance(Queue& ended) {
  while (Operation* const operation = arrivals_.first) {
    if (operation->kind == Operation::Kind::kReceive) {
      admitReceive(*operation);
    } else {
      Outbound& outbound = outbound_[operation->route.peer];
      outbound.sends.push(arrivals_.pop());
    }
  }
  for (auto& [peer, outbound] : outbound_) send(peer, outbound, ended);
  for (auto& [peer, inbound] : inbound_) {
    // Few at a time, so that a peer that never pauses keeps nothing else waiting.
    for (int turn = 0; turn < 16 && (inbound.next ? readMessage(inbound, ended) : readEnvelope(peer, inbound));) ++turn;
    if (!inbound.pipe) continue;
    const bool awaited = inbound.receives > 0 || inbound.receive || (inbound.next && inbound.next->data);
    inbound.pipe->awaited = awaited;
    if (awaited && inbound.pipe->control()) inbound.pipe->control()->await();
  }
  while (deliverHeld(ended)) deliveries_.pop_front();
}

void Matcher::admitReceive(Operation& receive) {
  const auto held = std::ranges::find_if(held_, [&](const Held& each) { return fits(receive, each.source, each.tag); });
  if (held != held_.end()) {
    deliveries_.push_back({&receive, std::move(*held)});
    held_.erase(held);
    arrivals_.pop();
    return;
  }
  if (receive.fromAnyPeer) {
    for (uint32_t peer = 0; inbound_.size() < group_.ranks(); ++peer) inbound_.try_emplace(peer);
  }
  ++(receive.fromAnyPeer ? receivesFromAny_ : inbound_[receive.route.peer].receives);
  unmatched_.push(arrivals_.pop());
}

Operation* Matcher::match(const Held& message) {
  Operation* const receive =
      unmatched_.take([&](const Operation& each) { return fits(each, message.source, message.tag); });
  if (receive) --(receive->fromAnyPeer ? receivesFromAny_ : inbound_.at(message.source).receives);
  return receive;
}

void Matcher::send(uint32_t peer, Outbound& outbound, Queue& ended) {
  while (Operation* const send = outbound.sends.first) {
    const bool begun = outbound.announced || outbound.step.posted;
    if (!begun && !isReady(*send)) return;
    if (!begun) Writer(outbound.envelope).number(send->tag.value_or(0)).number(send->message.bytes);
    const Message part =
        outbound.announced ? send->message : Message{outbound.envelope.data(), outbound.envelope.size()};
    if (!outbound.step.advance(group_.to({peer, lane_}), part)) return;
    outbound.announced = !outbound.announced;
    if (outbound.announced) continue;
    send->bytes = send->message.bytes;
    ended.push(outbound.sends.pop());
  }
}

// A receive from any peer leaves an envelope's receive posted on every other pipe, and those peers are free to leave.
bool Matcher::readEnvelope(uint32_t peer, Inbound& inbound) {
  if (inbound.left && inbound.receives > 0) throw Error(*inbound.left);
  if (inbound.left || inbound.receives + receivesFromAny_ == 0) return false;
  if (!inbound.pipe) {
    inbound.pipe = &group_.from({peer, lane_});
    inbound.pipe->standBy();
  }
  std::optional<uint64_t> bytes;
  try {
    bytes = inbound.step.advance(*inbound.pipe, {inbound.envelope.data(), inbound.envelope.size()});
  } catch (const Error& error) {
    const Control* const control = inbound.pipe->control();
    if (error.kind() != Error::kRemote || !control || !control->peerLeft()) throw;
    inbound.left = error;  // if the peer died, Group::checkPeers says so
    return true;
  }
  if (!bytes) return false;
  if (*bytes != inbound.envelope.size()) {
    throw Error(Error::kRemote, "rank ", peer, " sent a message without a tag on lane ", lane_);
  }
  Reader reader(inbound.envelope);
  inbound.next = Held{peer, reader.number<uint64_t>(), reader.number<uint64_t>()};
  return true;
}

bool Matcher::readMessage(Inbound& inbound, Queue& ended) {
  Held& next = *inbound.next;  // NOLINT(bugprone-unchecked-optional-access): the caller has checked
  if (!inbound.receive && !next.data) inbound.receive = match(next);
  if (!inbound.receive && !next.data) {
    if (inbound.receives + receivesFromAny_ == 0) return false;
    if (next.bytes > kMostHeldBytes || heldBytes_ + next.bytes + kBytesToHoldOne > kMostHeldBytes) {
      throw Error(Error::kUsage, "more than ", kMostHeldBytes >> 30, " GiB of messages, the last from rank ",
                  next.source, " with tag ", next.tag,
                  ", are ahead of one that is awaited: start their receives first");
    }
    next.data = std::make_unique_for_overwrite<uint8_t[]>(next.bytes);
    heldBytes_ += next.bytes + kBytesToHoldOne;
  }

  Message place{next.data.get(), next.bytes};
  if (const Operation* const receive = inbound.receive) {
    requireRoom(*receive, next.source, next.bytes);
    if (!inbound.step.posted && !isReady(*receive)) return false;
    place = {receive->message.data, next.bytes, receive->message.onDevice};
  }
  const std::optional<uint64_t> bytes = inbound.step.advance(*inbound.pipe, place);
  if (!bytes) return false;
  if (*bytes != next.bytes) {
    throw Error(Error::kRemote, "rank ", next.source, " announced ", next.bytes, " bytes and sent ", *bytes);
  }

  if (inbound.receive) {
    noteArrival(*inbound.receive, next.source, next.bytes);
    ended.push(*std::exchange(inbound.receive, nullptr));
  } else {
    inbound.receive = match(next);  // one may have been started while the message was being copied aside
    if (inbound.receive) {
      deliveries_.push_back({inbound.receive, std::move(next)});
      inbound.receive = nullptr;
    } else {
      held_.push_back(std::move(next));
    }
  }
  inbound.next.reset();
  return true;
}

bool Matcher::deliverHeld(Queue& ended) {
  if (deliveries_.empty()) return false;
  Delivery& delivery = deliveries_.front();
  Operation& receive = *delivery.receive;
  const Held& message = delivery.message;
  requireRoom(receive, message.source, message.bytes);
  if (!delivery.in.posted && !isReady(receive)) return false;
  if (!copyOut_ || !copyIn_) {
    const std::shared_ptr<uint8_t> ring = newRing();
    copyOut_.emplace(true, group_.rank(), ring, group_.workspace(), group_.gpu(), SharedPipe::kCollectiveCapacity);
    copyIn_.emplace(false, group_.rank(), ring, group_.workspace(), group_.gpu(), SharedPipe::kCollectiveCapacity);
  }
  delivery.sent = delivery.sent || delivery.out.advance(*copyOut_, {message.data.get(), message.bytes});
  if (!delivery.in.advance(*copyIn_, receive.message)) return false;
  noteArrival(receive, message.source, message.bytes);
  heldBytes_ -= message.bytes + kBytesToHoldOne;
  ended.push(receive);
  return true;
}

void Matcher::abandon(Queue& ended) noexcept {
  copyOut_.reset();
  copyIn_.reset();
  const auto drain = [&](Queue& queue) {
    while (queue.first) ended.push(queue.pop());
  };
  drain(arrivals_);
  drain(unmatched_);
  for (auto& [peer, outbound] : outbound_) drain(outbound.sends);
  for (auto& [peer, inbound] : inbound_) {
    if (inbound.receive) ended.push(*std::exchange(inbound.receive, nullptr));
  }
  for (; !deliveries_.empty(); deliveries_.pop_front()) ended.push(*deliveries_.front().receive);
  held_.clear();
}

}  // namespace hushring
