#include "coll/run/tree.h"

#include "base/awake_timer.h"
#include "coll/group/backoff.h"

namespace hushring {
namespace {

constexpr size_t kMaxNoteBytes = 1 << 20;

// Blocks until the message has gone or come, and returns its size. `toPeer` shows whether the peer is alive. A live
// peer may itself be waiting for a rank that is lost, and will name that rank, so it is given time. Once it has gone,
// only its last bytes are waited for, and not for a second time-out.
uint64_t awaitTransfer(Pipe& pipe, Pipe& toPeer, uint32_t peer, const Message& message, Milliseconds timeout) {
  // Under NCCL a connector waits for a frozen peer, but an abort cannot interrupt this call. Elsewhere the
  // connector gives up first.
  AwakeTimer connecting(outageLimit(timeout) + 2 * silenceLimit(timeout));
  std::optional<AwakeTimer> gone;
  bool posted = false;
  for (Backoff backoff;; backoff.pause()) {
    try {
      posted = posted || pipe.post(message);
    } catch (const Error& error) {
      // A peer that noticed first that the tables differ has already stopped listening.
      if (error.kind() == Error::kRemote) {
        throw Error(Error::kRemote, error.what(), " (it may have failed, as it does if it holds another member table)");
      }
      if (error.kind() != Error::kAuthentication) throw;
      throw Error(Error::kAuthentication, "rank ", peer,
                  " holds another member table, or another key: the rendezvous is stale or was changed");
    }
    if (const std::optional<uint64_t> bytes = pipe.poll()) return *bytes;
    Control* const control = toPeer.control();
    if (!control) {
      if (!connecting.expired()) continue;
      throw Error(Error::kRemote, "rank ", peer, " did not confirm the member table within ", describeTimeout(timeout));
    }
    for (Control* each : {control, pipe.control()}) {
      if (!each) continue;
      each->waitForFrozenPeer(false);
      each->await();
    }
    if (control->peerLeft()) {
      if (!gone) gone.emplace(std::max(timeout / 8, graceFor(timeout)) + control->backOff());
      if (!gone->expired()) continue;
      throw Error(Error::kRemote, "rank ", peer, " has left or was cut off, and did not confirm the member table");
    }
    if (control->failed()) throw Error(Error::kRemote, "rank ", peer, ": ", control->failure().what());
  }
}

}  // namespace

Tree::Tree(Group& group) : group_(group) {
  const uint32_t rank = group.rank();
  if (rank > 0) neighbours_.push_back({(rank - 1) / 2});
  for (const uint32_t child : {2 * rank + 1, 2 * rank + 2}) {
    if (child < group.ranks()) neighbours_.push_back({child});
  }
}

uint64_t Tree::transfer(Pipe& (Group::*direction)(Route), const Neighbour& neighbour, const Message& message) {
  const Route route{neighbour.rank, kTreeLane};
  return awaitTransfer((group_.*direction)(route), group_.to(route), neighbour.rank, message,
                       group_.network().settings().timeout);
}

uint64_t Tree::over(Pipe& (Group::*direction)(Route), Side side, const Message& message) {
  uint64_t size = 0;
  for (const Neighbour& neighbour : neighbours_) {
    if (isOn(side, neighbour)) size = transfer(direction, neighbour, message);
  }
  return size;
}

// Each connection binds the table's hash, so an empty message up the tree and the note down it are the proof.
std::string Tree::confirm(std::string note) {
  const uint32_t rank = group_.rank();
  const auto wholeNote = [&] { return Message{reinterpret_cast<uint8_t*>(note_.data()), note_.size()}; };

  // Every connection is made first, so that a failure has a way to every rank that has come this far.
  over(&Group::to, kParent, {});
  over(&Group::to, kChildren, {});
  over(&Group::from, kChildren, {});
  over(&Group::from, kParent, {});

  over(&Group::from, kChildren, {});
  over(&Group::to, kParent, {});
  note_ = rank == 0 ? std::move(note) : std::string(kMaxNoteBytes, '\0');
  if (rank > 0) note_.resize(over(&Group::from, kParent, wholeNote()));
  over(&Group::to, kChildren, wholeNote());
  return std::exchange(note_, {});
}

Secret Tree::shareFreshSecret() {
  const Message message{secret_.data(), secret_.size()};
  if (group_.rank() == 0) {
    fillRandom(secret_);
  } else if (over(&Group::from, kParent, message) != message.bytes) {
    throw Error(Error::kRemote, "the group's key has the wrong size");
  }
  over(&Group::to, kChildren, message);
  return std::exchange(secret_, {});
}

uint64_t Tree::greatest(uint64_t own) {
  const Message message{number_.data(), number_.size()};
  const auto receiveFrom = [&](Side side) {
    for (const Neighbour& neighbour : neighbours_) {
      if (!isOn(side, neighbour)) continue;
      if (transfer(&Group::from, neighbour, message) != message.bytes) {
        throw Error(Error::kRemote, "rank ", neighbour.rank, " sent a number of the wrong size");
      }
      own = std::max(own, Reader(number_).number<uint64_t>());
    }
    Writer(number_).number(own);
  };
  receiveFrom(kChildren);
  over(&Group::to, kParent, message);
  receiveFrom(kParent);
  over(&Group::to, kChildren, message);
  return own;
}

std::chrono::microseconds Tree::roundTrip() {
  std::chrono::microseconds longest{};
  for (const Neighbour& neighbour : neighbours_) {
    const Control* const control = group_.to({neighbour.rank, kTreeLane}).control();
    if (control) longest = std::max(longest, control->roundTrip());
  }
  return longest;
}

void Tree::compare(const std::optional<CallSummary>& waiting) {
  for (Neighbour& neighbour : neighbours_) {
    listen(neighbour);
    if (waiting && neighbour.shown != waiting->sequence) show(neighbour, *waiting);
    if (waiting && neighbour.latest) requireAgreement(*waiting, group_.rank(), *neighbour.latest, neighbour.rank);
  }
}

void Tree::leave(uint64_t finished) {
  for (Neighbour& neighbour : neighbours_) show(neighbour, {.sequence = finished, .leaving = true});
}

// In listen and show, a broken connection only marks the neighbour silent. Group::checkPeers decides whether it is a
// failure.
void Tree::listen(Neighbour& neighbour) {
  while (!neighbour.silent) {
    std::optional<uint64_t> bytes;
    try {
      Pipe& pipe = group_.from({neighbour.rank, kTreeLane});
      neighbour.receiving = neighbour.receiving || pipe.post({neighbour.incoming.data(), neighbour.incoming.size()});
      bytes = pipe.poll();
    } catch (const Error&) {
      neighbour.silent = true;
    }
    if (!bytes) return;
    if (*bytes != neighbour.incoming.size()) {
      throw Error(Error::kRemote, "rank ", neighbour.rank, " described a call in ", *bytes, " bytes, which is too few");
    }
    neighbour.receiving = false;
    neighbour.latest = CallSummary::decode(neighbour.incoming);
    neighbour.silent = neighbour.latest->leaving;
  }
}

void Tree::show(Neighbour& neighbour, const CallSummary& call) {
  if (neighbour.silent) return;
  try {
    Pipe& pipe = group_.to({neighbour.rank, kTreeLane});
    if (neighbour.sending && !pipe.poll()) return;
    neighbour.outgoing = call.encode();
    neighbour.sending = pipe.post({neighbour.outgoing.data(), neighbour.outgoing.size()});
    if (neighbour.sending) neighbour.shown = call.sequence;
  } catch (const Error&) {
    neighbour.silent = true;
  }
}

}  // namespace hushring
