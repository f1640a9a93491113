#include "guard/core/connection.h"

#include <linux/sockios.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include "guard/core/evidence.h"

namespace hushring::guard {
namespace {

constexpr size_t kSpareBuffers = 4;
constexpr unsigned kMostUnwantedBatches = 16;
// At exit, for bytes that have all been sent once.
constexpr auto kPatienceForAcknowledgement = std::chrono::seconds(1);

auto& spareBuffers() { return Loop::own<std::vector<std::unique_ptr<uint8_t[]>>>(); }

size_t queued(int socket, unsigned long which) {
  int bytes = 0;
  checked(ioctl(socket, which, &bytes));
  return bytes;
}

}  // namespace

Bytes Buffer::space() {
  if (!memory_ && spareBuffers().empty()) {
    memory_ = std::make_unique_for_overwrite<uint8_t[]>(kBytes);
  } else if (!memory_) {
    memory_ = std::move(spareBuffers().back());
    spareBuffers().pop_back();
  }
  std::memmove(memory_.get(), &memory_[begin_], end_ - begin_);
  end_ -= std::exchange(begin_, 0);
  return {&memory_[end_], kBytes - end_};
}

void Buffer::releaseIfEmpty() {
  if (!memory_ || begin_ != end_) return;
  begin_ = end_ = 0;
  if (spareBuffers().size() < kSpareBuffers) spareBuffers().push_back(std::move(memory_));
  memory_.reset();
}

void Connection::start() {
  const std::string peer = addressOf(ends_.standIn().names.peer).host();
  traffic_ = &connectedTo(peer, peer, "guard");
  host().noteNode(reinterpret_cast<const sockaddr&>(ends_.standIn().names.peer));
  Loop::get().watch(ends_.tcp(), *this, Side::kTcp);
  Loop::get().watch(ends_.ours(), *this, Side::kStandIn);
}

void Connection::onEvents(Side side, uint32_t events) {
  const bool room = events & (EPOLLOUT | EPOLLHUP | EPOLLERR);
  if (side == Side::kStandIn) {
    standInEvents_ |= events;
    written_ = true;
    standInFull_ &= !room;
  } else {
    tcpEnded_ |= (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    arrived_ |= tcpEnded_ || (events & EPOLLIN);
    tcpFull_ &= !room;
    if (events & EPOLLERR) stopSending();
  }
  advance();
}

void Connection::advance() {
  const bool moreToSend = send(), moreToReceive = receive();
  watchForRoom();
  if (moreToSend || moreToReceive) Loop::get().resume(*this);
  finishIfOver();
}

// The byte that stays in our end has been sent already.
size_t Connection::unread() const { return std::max<size_t>(queued(ends_.ours(), SIOCINQ), 1) - 1; }

size_t Connection::unacknowledged() const { return queued(ends_.tcp(), SIOCOUTQ); }

bool Connection::programGone() const { return exiting_ || (standInEvents_ & EPOLLHUP); }

bool Connection::send() {
  if (sendingStopped_ || tcpFull_) return false;
  if (out_.waiting().empty()) {
    if (lastSealed_ || !written_) return false;
    const size_t bytes = exiting_ ? owed_ : unread(), taken = std::min(bytes, Buffer::kPayloads * kMaxPayloadBytes);
    // An ending was seen before the count, so nothing can have been written after it.
    const bool ended = exiting_ || (standInEvents_ & EPOLLRDHUP);
    written_ = taken < bytes || ended;
    if (taken > 0) {
      sealWritten(taken);
    } else if (ended) {
      streams_.out.sealBare(programsEnding(), out_.space().first(kHeaderBytes));
      out_.produce(kHeaderBytes);
      lastSealed_ = true;
    } else {
      return false;
    }
  }
  const Bytes records = out_.waiting();
  const ssize_t sent = ::send(ends_.tcp(), records.data(), records.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent < 0 && errno != EAGAIN) {
    stopSending();  // what the peer sent before can still be read
    return false;
  }
  out_.consume(std::max<ssize_t>(sent, 0));
  sent_ += std::max<ssize_t>(sent, 0);
  tcpFull_ = !out_.waiting().empty();
  out_.releaseIfEmpty();
  return !tcpFull_ && !lastSealed_ && written_;
}

// Reads past the byte that stayed, straight into the records, and only peeks at the last byte, which stays in turn.
void Connection::sealWritten(size_t bytes) {
  const Bytes space = out_.space();
  uint8_t stayed = 0;
  std::array<iovec, 1 + Buffer::kPayloads> parts = {iovec{&stayed, 1}};
  size_t count = 1, end = 0;
  for (size_t left = bytes; left > 0; ++count) {
    parts[count] = {&space[end + kPayloadOffset], std::min(left, kMaxPayloadBytes)};
    left -= parts[count].iov_len;
    end += parts[count].iov_len + kPayloadOverhead;
  }
  msghdr message = {.msg_iov = parts.data(), .msg_iovlen = count};
  --parts[count - 1].iov_len;
  if (recvmsg(ends_.ours(), &message, MSG_DONTWAIT) != static_cast<ssize_t>(bytes) ||
      recv(ends_.ours(), &space[end - kTagBytes - 1], 1, MSG_PEEK | MSG_DONTWAIT) != 1) {
    throw Error(Error::kUsage, "the program sent urgent data or descriptors, which a guarded socket cannot carry");
  }
  ++parts[count - 1].iov_len;
  for (const iovec& part : std::span(parts).subspan(1, count - 1)) {
    streams_.out.sealPayload({static_cast<uint8_t*>(part.iov_base) - kPayloadOffset, part.iov_len + kPayloadOverhead});
  }
  out_.produce(end);
  countPayload(traffic_->sentBytes, bytes);
  owed_ -= std::min(owed_, bytes);
}

// As in TCP, a close is a reset if it leaves bytes unread or has a linger time of zero.
RecordKind Connection::programsEnding() const {
  linger option{};
  socklen_t size = sizeof option;
  libc().getsockopt(ends_.tcp(), SOL_SOCKET, SO_LINGER, &option, &size);
  const bool closed = exiting_ || ((standInEvents_ & EPOLLHUP) && !endingPassedOn_);
  const bool reset = (standInEvents_ & EPOLLERR) || (closed && option.l_onoff && option.l_linger == 0);
  return reset ? RecordKind::kAbort : RecordKind::kClose;
}

// The program's writes fail from here on. Making room wakes a writer that polls.
void Connection::stopSending() {
  if (std::exchange(sendingStopped_, true)) return;
  out_ = {};
  tcpFull_ = false;
  if (exiting_) return;
  shutdown(ends_.ours(), SHUT_RD);
  dropFiller(ends_.ours(), unread() + 1);
}

bool Connection::receive() {
  if (!deliver()) return false;
  openRecords();
  if (endOpened_ == 0 && !peersEnding_ && arrived_) {
    const Bytes space = in_.space();
    const ssize_t got = recv(ends_.tcp(), space.data(), space.size(), MSG_DONTWAIT);
    if (got > 0) {
      in_.produce(got);
      arrived_ = tcpEnded_ || static_cast<size_t>(got) == space.size();
      openRecords();
    } else if (got < 0 && errno == EAGAIN) {
      arrived_ = false;
    } else {
      breakOff(got < 0 && errno != ECONNRESET && errno != EPIPE
                   ? describeErrno()
                   : "it ended without an authentic close: the peer was killed, or the network cut it");
    }
  }
  if (!deliver()) return false;
  in_.releaseIfEmpty();
  return !peersEnding_ && (arrived_ || in_.waiting().size() >= streams_.in.nextBytes());
}

void Connection::openRecords() {
  try {
    while (!peersEnding_ && endOpened_ < opened_.size() && in_.waiting().size() >= streams_.in.nextBytes()) {
      const Bytes record = in_.waiting().first(streams_.in.nextBytes());
      in_.consume(record.size());
      const auto [kind, payload] = streams_.in.open(record);
      if (kind != RecordKind::kData) peersEnding_ = kind;
      if (payload.empty()) continue;
      opened_[endOpened_++] = {payload.data(), payload.size()};
      countPayload(traffic_->receivedBytes, payload.size());
      lostOpening_ = nullptr;
    }
  } catch (const Error& error) {
    breakOff(error.kind() == Error::kAuthentication ? "a record failed authentication: bytes were changed on the way"
                                                    : error.what());
  }
  if (peersEnding_ == RecordKind::kAbort) stopSending();
}

// True once no opened payload waits.
bool Connection::deliver() {
  if (firstOpened_ < endOpened_) {
    if (standInFull_) return false;
    const msghdr message = {.msg_iov = &opened_[firstOpened_], .msg_iovlen = endOpened_ - firstOpened_};
    const ssize_t sent = exiting_ ? 0 : sendmsg(ends_.ours(), &message, MSG_NOSIGNAL | MSG_DONTWAIT);
    const bool unwanted = exiting_ || (sent < 0 && (errno == EPIPE || errno == ECONNRESET));
    if (sent < 0 && !unwanted && errno != EAGAIN) checked(sent);
    // TCP would reset at the first such byte. A few are let pass, so that what the program wrote last still arrives.
    if (unwanted && programGone() && ++unwantedBatches_ == kMostUnwantedBatches) breakOff({});
    for (size_t left = unwanted ? SIZE_MAX : std::max<ssize_t>(sent, 0); firstOpened_ < endOpened_; ++firstOpened_) {
      iovec& payload = opened_[firstOpened_];
      if (left < payload.iov_len) {
        payload = {static_cast<uint8_t*>(payload.iov_base) + left, payload.iov_len - left};
        standInFull_ = true;
        return false;
      }
      left -= payload.iov_len;
    }
  }
  firstOpened_ = endOpened_ = 0;
  return true;
}

// The program gets what was authentic, and then a reset. The peer gets its reset now.
void Connection::breakOff(const std::string& cause) {
  if (!programGone()) warn(cause);
  if (!programGone() && lostOpening_) lostOpening_();
  peersEnding_ = RecordKind::kAbort;
  stopSending();
  disconnect(ends_.tcp());
}

// Room is watched for only while it is wanted, since each read by the program would else wake this thread.
void Connection::watchForRoom() {
  if (std::exchange(watchingTcp_, tcpFull_) != tcpFull_) Loop::get().watch(ends_.tcp(), *this, Side::kTcp, tcpFull_);
  if (std::exchange(watchingStandIn_, standInFull_) != standInFull_) {
    Loop::get().watch(ends_.ours(), *this, Side::kStandIn, standInFull_);
  }
}

void Connection::finishIfOver() {
  if (exiting_) return;  // the program's other threads must not see what its own exit has caused
  const bool allSent = sendingStopped_ || (lastSealed_ && out_.waiting().empty());
  if (peersEnding_ && endOpened_ == 0) {
    if (peersEnding_ == RecordKind::kClose && !std::exchange(endingPassedOn_, true)) shutdown(ends_.ours(), SHUT_WR);
    if (!allSent) return;
    // Without the byte that stays, the program reads an orderly end.
    if (peersEnding_ == RecordKind::kClose) {
      shutdown(ends_.ours(), SHUT_RD);
      dropFiller(ends_.ours(), queued(ends_.ours(), SIOCINQ) + 1);
    }
  } else if (!allSent || !(standInEvents_ & EPOLLHUP)) {
    return;
  } else if (!sendingStopped_ && unacknowledged() > 0) {
    // The peer's own Close would reset a closed socket, and the kernel would then drop what it has yet to send.
    return Loop::get().startTicking(*this);
  }
  ends_.close();
  Loop::get().finish(*this);
}

bool Connection::serve(Request request, bool first) {
  if (request == Request::kFreePorts) return true;
  if (first && !exiting_) {
    owed_ = lastSealed_ ? 0 : unread();
    exiting_ = request == Request::kCloseAll;
    written_ = true;
    standInFull_ = false;
    stalled_.reset();
    Loop::get().resume(*this);
  }
  if (sendingStopped_) return true;
  const bool inKernel = owed_ == 0 && out_.waiting().empty() && (lastSealed_ || !exiting_);
  // The kernel goes on alone, but the peer's Close would make it drop what it has yet to send.
  if (inKernel && peersEnding_) return true;
  const bool onWire = inKernel && queued(ends_.tcp(), SIOCOUTQNSD) == 0;
  const size_t pending = unacknowledged();
  if (onWire && pending <= kHeaderBytes) return true;

  const uint64_t progress = 2 * sent_ - pending + onWire;
  if (std::exchange(lastProgress_, progress) != progress || !stalled_) {
    stalled_.emplace(onWire ? kPatienceForAcknowledgement : settings().timeout);
  }
  if (!stalled_->expired()) return false;
  if (!onWire) warn("this process is ending, and the peer has not read its last bytes within HUSHRING_TIMEOUT");
  return true;
}

void Connection::fail(const Error& cause) {
  disconnect(ends_.tcp());
  ends_.close();
  Loop::get().finish(*this);
  warn(cause.what());
}

void Connection::warn(const std::string& cause) const {
  const Address peer = addressOf(ends_.standIn().names.peer);
  warnOnce("the guarded connection with " + peer.text() + " is reset", cause, peer.host());
}

}  // namespace hushring::guard
