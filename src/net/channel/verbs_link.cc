#include "net/channel/verbs_link.h"

#include "base/counters.h"

namespace hushring {

using namespace std::chrono_literals;

VerbsLink::VerbsLink(VerbsSocket& socket, const Control& control)
    : queuePairs_(std::move(socket.queuePairs)),
      out_(std::move(socket.out)),
      in_(std::move(socket.in)),
      control_(control) {}

// Both work on a copy, so that registered memory never holds a header's fields in clear.
void VerbsLink::send(const Header& header, Bytes rest) {
  std::array<uint8_t, kHeaderBytes> sealed;
  out_.seal(header, sealed);
  queuePairs_->sendShort(sealed, rest);
}

Header VerbsLink::open(ConstBytes message) {
  std::array<uint8_t, kHeaderBytes> sealed;
  if (message.size() < sealed.size()) throw changed();
  std::memcpy(sealed.data(), message.data(), sealed.size());
  return in_.open(sealed);
}

Error VerbsLink::changed() {
  count(Counter::kAuthFailures);
  return {Error::kAuthentication, "a message failed authentication: its framing was changed"};
}

// A NIC answers even for a frozen process, since every message has a buffer. The NIC's own retries would end the wait
// too, but late: their interval is a power of two, and NCCL_IB_TIMEOUT may make it hours. By default it is under two
// sevenths of the time-out, so a third more sees one retry after any shorter outage.
void VerbsLink::requireHope() {
  queuePairs_->requireIntact();
  const uint64_t completions = queuePairs_->completions();
  const bool moved = std::exchange(completions_, completions) != completions;
  if (moved) sincePeerLeft_.reset();
  const Milliseconds timeout = control_.timeout();
  if (moved || !queuePairs_->awaitsAcknowledgement()) {
    unansweredSince_.reset();
  } else if (!unansweredSince_) {
    unansweredSince_ = control_.age();
  } else if (control_.age() - *unansweredSince_ > timeout + timeout / 3) {
    throw Error(Error::kRemote, "verbs has had no acknowledgement on the way ", queuePairs_->describeRail(0), " for ",
                describeTimeout(timeout), ": packets are being lost, or a port is down");
  }
  if (!control_.peerLeft()) return;
  if (!sincePeerLeft_) sincePeerLeft_.emplace(graceFor(timeout), 10ms);
  if (sincePeerLeft_->expired()) throw Error(Error::kRemote, "the peer has left");
}

}  // namespace hushring
