#include "net/control.h"

#include <algorithm>

#include "base/log.h"

namespace hushring {
namespace {

constexpr int kTicksPerTimeout = 8;
constexpr int kMaxRecordsAtOnce = 64;  // so that one peer cannot hold the reactor

}  // namespace

std::string describeTimeout(Milliseconds timeout) {
  return concat(std::chrono::duration<double>(timeout).count(), " s (HUSHRING_TIMEOUT)");
}

template <class Step>
void Control::inBackground(Step step) {
  const std::lock_guard lock(mutex_);
  if (!failure_) {
    step();
    if (failure_ && !quiet_) logWarning(failure_->what());
  }
  if (watch_ && (failure_ || peerLeft_)) watch_->mute();
}

Control::Control(Reactor& reactor, std::unique_ptr<Socket> socket, HeaderStream out, HeaderStream in, Timeouts timeouts,
                 std::string description)
    : reactor_(reactor),
      socket_(std::move(socket)),
      timeouts_(timeouts),
      description_(std::move(description)),
      out_(std::move(out)),
      in_(std::move(in)) {
  const auto lock = reactor.lock();
  watch_.emplace(reactor, socket_->descriptor(),
                 Reactor::Handlers{
                     .onReadable = [this] { inBackground([this] { receive(); }); },
                     .onTick = [this](Milliseconds elapsed) { inBackground([&] { tick(elapsed); }); },
                     .period = std::min(timeouts.ours, timeouts.peers) / kTicksPerTimeout,
                 });
}

Control::~Control() {
  {
    const auto lock = reactor_.lock();
    watch_.reset();
  }
  send(RecordKind::kClose);
}

Error Control::fail(const Error& cause) {
  const std::lock_guard lock(mutex_);
  settle(cause, true);
  return failure_.value_or(cause);
}

Error Control::failure() { return fail({Error::kInternal, "asked for a failure that has not happened"}); }

bool Control::peerDied() {
  const std::lock_guard lock(mutex_);
  return peerLeft_ && !peerClosed_;
}

std::optional<std::string> Control::peerReport() {
  const std::lock_guard lock(mutex_);
  receive();  // the reactor may not have come to it yet
  return peerReport_;
}

Error Control::explain(const Error& symptom) {
  const std::lock_guard lock(mutex_);
  receive();  // the peer's own account may have arrived with the symptom
  if (peerClosed_) return {Error::kRemote, "the peer closed the connection while a transfer still needed it"};
  if (peerLeft_) return {Error::kRemote, "the peer died or was cut off: its connection ended without a clean close"};
  return symptom;
}

void Control::settle(const Error& cause, bool tellPeer) {
  if (failure_) return;
  failure_.emplace(cause.kind(), description_, ": ", cause.what());
  failed_.store(true, std::memory_order_release);
  if (tellPeer) send(RecordKind::kAbort, cause.what());
  canSend_ = false;
}

// A socket that does not take these few bytes is broken. The peer then finds silence, and we find it by reading.
void Control::send(RecordKind kind, std::string_view text) noexcept {
  if (!canSend_ || peerLeft_) return;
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
  for (int records = 0; records < kMaxRecordsAtOnce && !failure_ && !peerLeft_; ++records) {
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
  sinceHeard_ = {};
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
  age_.store(age() + elapsed, std::memory_order_relaxed);
  if (peerLeft_) return;
  sinceSent_ += elapsed;
  // Ticks come a little early or late, hence the margins.
  if (sinceSent_ >= timeouts_.peers / (kTicksPerTimeout + 2)) {
    sinceSent_ = {};
    send(RecordKind::kKeepAlive);
  }
  const auto silent = [&] { return sinceHeard_ >= timeouts_.ours - timeouts_.ours / (2 * kTicksPerTimeout); };
  sinceHeard_ += elapsed;
  if (silent()) receive();
  if (silent()) {
    settle({Error::kRemote, "the peer is dead, frozen or cut off: no keep-alive for ", describeTimeout(timeout())},
           true);
  }
}

}  // namespace hushring
