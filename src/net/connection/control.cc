#include "net/connection/control.h"

#include <algorithm>

#include "base/log.h"

namespace hushring {
namespace {

constexpr int kKeepAlivesPerTimeout = 8;
constexpr int kMaxRecordsAtOnce = 64;  // so that one peer cannot hold the reactor
// Keep-alives to a peer that takes none must leave room in the socket for a whole Close or Abort.
constexpr size_t kMaxQueuedBytes = 1024;

}  // namespace

std::string describeTimeout(Milliseconds timeout) {
  return concat(std::chrono::duration<double>(timeout).count(), " s (HUSHRING_TIMEOUT)");
}

// Runs a step on the reactor's thread. The call may destroy this object.
template <class Step>
void Control::inBackground(Step step) {
  std::unique_lock lock(mutex_);
  if (!settled_) {
    step();
    if (failure_ && settled_ && left_) {
      if (!peerReport_ && dataUndelivered()) logWarning(failure_->what(), "; what was sent last may not arrive");
    } else if (failure_ && settled_ && !quiet_) {
      logWarning(failure_->what());
    }
  }
  if (watch_ && (settled_ || peerLeft_)) watch_->mute();
  if (settled_ || left_) {
    spoolWatches_.clear();
  } else if (peerLeft_) {
    spool();
  }
  const bool left = left_;
  lock.unlock();
  if (left) reactor_.lingering().review(*this);
}

Control::Control(Reactor& reactor, std::unique_ptr<Socket> socket, DataSockets data, HeaderStream out, HeaderStream in,
                 Timeouts timeouts, std::string description)
    : reactor_(reactor),
      socket_(std::move(socket)),
      data_(std::move(data)),
      timeouts_(timeouts),
      description_(std::move(description)),
      out_(std::move(out)),
      in_(std::move(in)),
      liveness_(*socket_, timeouts.ours, std::min(timeouts.ours, timeouts.peers),
                timeouts.peers / kKeepAlivesPerTimeout) {
  const Milliseconds shorter = std::min(timeouts.ours, timeouts.peers);
  socket_->keepAlive(shorter);
  for (const auto& each : data_.all) {
    each->keepAlive(shorter);
    liveness_.addOneWaySocket(*each);
  }
}

Control::Handle Control::start(std::unique_ptr<Control> control, const void* owner) {
  Control* const self = control.get();
  const auto lock = self->reactor_.lock();
  self->reactor_.lingering().keep(std::move(control), owner);
  Handle handle(self);
  self->watch_.emplace(self->reactor_, self->socket_->descriptor(),
                       Reactor::Handlers{
                           .onReadable = [self] { self->inBackground([self] { self->receive(); }); },
                           .onTick = [self](Milliseconds elapsed) { self->inBackground([&] { self->tick(elapsed); }); },
                           .period = std::min(self->timeouts_.ours, self->timeouts_.peers) / Liveness::kTicksPerTimeout,
                       });
  return handle;
}

void Control::leave() noexcept {
  const std::lock_guard lock(mutex_);
  if (std::exchange(left_, true) || settled_ || peerLeft_) return;
  send(RecordKind::kClose);
  canSend_ = false;
  if (!data_.spools.empty()) return;
  for (const auto& each : data_.all) each->endWriting();
}

// Lingers until the peer hangs up, which it does once it has everything or when it leaves too, or until all bytes are
// acknowledged. A frozen peer cannot hang up, but its kernel acknowledges what fits in its buffer.
bool Control::lingers() noexcept {
  const std::lock_guard lock(mutex_);
  return watch_ && !settled_ && !peerLeft_ && (socket_->unacknowledged() > 0 || dataUndelivered());
}

// The FIN counts as one unacknowledged byte, hence "> 1".
bool Control::dataUndelivered() const {
  return std::ranges::any_of(data_.all, [](const auto& each) { return each->unacknowledged() > 1; });
}

Error Control::fail(const Error& cause) {
  const std::lock_guard lock(mutex_);
  // After leave(), as at exit, only record the error: an Abort would make the peer drop transfers that completed.
  left_ ? record(cause) : settle(cause, true);
  return failure_.value_or(cause);
}

Error Control::failure() { return fail({Error::kInternal, "asked for a failure that has not happened"}); }

bool Control::peerDied() {
  const std::lock_guard lock(mutex_);
  return peerLeft_ && !peerClosed_ && !left_;
}

std::optional<std::string> Control::peerReport() {
  const std::lock_guard lock(mutex_);
  receive();  // the reactor may not have come to it yet
  return peerReport_;
}

Error Control::explain(const Error& symptom) {
  const std::lock_guard lock(mutex_);
  receive();  // the peer's own account may have arrived with the symptom
  if (left_) return {Error::kUsage, "the process is exiting"};
  if (peerClosed_) return {Error::kRemote, "the peer closed the connection while a transfer still needed it"};
  if (peerLeft_) return {Error::kRemote, "it ", kEndedUncleanly};
  return symptom;
}

void Control::record(const Error& cause) {
  if (failure_) return;
  failure_.emplace(cause.kind(), description_, ": ", cause.what());
  failed_.store(true, std::memory_order_release);
}

void Control::settle(const Error& cause, bool tellPeer) {
  if (settled_) return;
  record(cause);
  settled_ = true;
  if (tellPeer && !peerLeft_) send(RecordKind::kAbort, cause.what());
  canSend_ = false;
  socket_->endKeepAlive();
  for (const auto& each : data_.all) each->endKeepAlive();
  if (!quiet_ || !peerClosed_) Lingering::noteFailure();  // else the owner decides, and then fails other connections
}

// A socket that does not take a whole record is broken, so sending stops. The peer notices the silence, and we notice
// when reading.
void Control::send(RecordKind kind, std::string_view text) noexcept {
  if (!canSend_) return;
  try {
    canSend_ = false;
    Record record{};
    Writer(Bytes(record).subspan(kHeaderFieldBytes)).bytes(asBytes(text.substr(0, kRecordBytes - kHeaderBytes)));
    out_.seal({.kind = kind, .bytes = bytesSent_.load(std::memory_order_relaxed)}, record);
    canSend_ = socket_->write(ConstBytes(record)) == record.size();
  } catch (...) {
    canSend_ = false;
  }
}

void Control::receive() {
  for (int records = 0; records < kMaxRecordsAtOnce && !settled_ && !peerLeft_; ++records) {
    try {
      incomingBytes_ += socket_->read(Bytes(incoming_).subspan(incomingBytes_));
    } catch (const Error&) {
      peerLeft_ = true;
    }
    if (incomingBytes_ < incoming_.size()) return;
    incomingBytes_ = 0;
    try {
      handle(in_.open(incoming_));
    } catch (...) {
      settle(currentError(), true);
    }
  }
}

void Control::handle(const Header& header) {
  liveness_.heard();
  if (std::exchange(warned_, false)) logInfo(description_, ": the peer is running again");
  peerBytesSent_.store(header.bytes, std::memory_order_relaxed);
  if (header.kind == RecordKind::kClose) {
    peerClosed_ = true;
    peerLeft_ = true;
  } else if (header.kind == RecordKind::kAbort) {
    const std::string_view text = asText(incoming_).substr(kHeaderFieldBytes, kRecordBytes - kHeaderBytes);
    settle({Error::kRemote, "the peer reports: ", peerReport_.emplace(printable(text.substr(0, text.find('\0'))))},
           false);
  } else if (header.kind != RecordKind::kKeepAlive) {
    throw Error(Error::kRemote, "the peer sent a control record of kind ", static_cast<int>(header.kind));
  }
}

void Control::tick(Milliseconds elapsed) {
  sinceSent_ += elapsed;
  // Ticks come a little early or late, hence the margin.
  if (sinceSent_ >= timeouts_.peers / kKeepAlivesPerTimeout * 3 / 4 && socket_->unacknowledged() < kMaxQueuedBytes) {
    sinceSent_ = {};
    send(RecordKind::kKeepAlive);
  }
  const bool awaited = awaited_.exchange(false, std::memory_order_relaxed) || left_;
  const Liveness::Verdict verdict = liveness_.tick(elapsed, awaited && !peerLeft_);
  backOff_.store(liveness_.backOff(), std::memory_order_relaxed);
  if (peerLeft_ || liveness_.sinceHeard() <= 2 * timeouts_.ours / kKeepAlivesPerTimeout) {
    age_.store(age() + elapsed, std::memory_order_relaxed);
  }
  // After our Close, time out undelivered data here: the receiver notices a lost rail only with a receive posted, and
  // may wait for us to exit before it posts one.
  if (!left_ || liveness_.allAnswer() || !dataUndelivered()) {
    undelivered_ = {};
  } else if (undelivered_.outlasts(elapsed, outageLimit(timeout()), {})) {
    return settle({Error::kRemote, "a data socket has had no answer for ", describeTimeout(timeout())}, false);
  }
  if (verdict == Liveness::Verdict::kWait) return;
  receive();  // a busy reactor may not have come to it yet
  if (!settled_ && !peerLeft_ && liveness_.sinceHeard() > Milliseconds()) judge(verdict);
}

void Control::judge(Liveness::Verdict verdict) {
  // A frozen process has written whole records, so a part of one means that the path holds the rest back.
  const bool waits = waitsForFrozen_ && incomingBytes_ == 0 && (!left_ || dataUndelivered());
  if (verdict == Liveness::Verdict::kUnreachable) {
    settle({Error::kRemote, "no keep-alive for ", describeTimeout(timeout()),
            ", and the peer's machine does not answer: it is down or cut off"},
           true);
  } else if (!waits) {
    settle({Error::kRemote, "no keep-alive for ", describeTimeout(timeout()), ": the peer is frozen or cut off"}, true);
  } else if (liveness_.answers() && !std::exchange(warned_, true)) {
    logWarning(description_, ": no keep-alive for ", describeTimeout(timeout()),
               ", though the peer's machine answers; still waiting, since it may be frozen, as in a debugger");
  }
}

// Reads a closing peer's remaining data into memory, and then hangs up to tell it that it may exit. Until then the peer
// lingers, and needs our keep-alives.
void Control::spool() {
  if (spooled_) return;
  bool complete = true;
  for (const auto& each : data_.spools) {
    const Spool::State state = each->fill();
    complete &= state == Spool::State::kComplete;
    if (state != Spool::State::kFilling) {
      spoolWatches_.erase(each.get());  // a full one is tried again at every tick
    } else if (!spoolWatches_.contains(each.get())) {
      spoolWatches_.try_emplace(each.get(), reactor_, each->descriptor(),
                                Reactor::Handlers{[this] { inBackground([] {}); }});
    }
  }
  if (!complete) return;
  spooled_ = true;
  canSend_ = false;
  socket_->endWriting();
}

}  // namespace hushring
