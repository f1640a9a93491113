#include "guard/core/listener.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/syscall.h>

#include "base/children.h"
#include "guard/core/responder.h"

namespace hushring::guard {
namespace {

// Each costs a key exchange, during which the process's connections wait.
constexpr unsigned kAcceptsPerTurn = 8;

struct QueueMessage {
  explicit QueueMessage(const Accepted& given = {}) : accepted(given) {}
  QueueMessage(const QueueMessage&) = delete;
  QueueMessage& operator=(const QueueMessage&) = delete;

  Accepted accepted;
  iovec part = {&accepted, sizeof accepted};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

}  // namespace

void Listener::start() {
  Loop::get().watch(ends_.ours(), *this, Side::kStandIn);
  Loop::get().watch(ends_.tcp(), *this, Side::kTcp);
}

void Listener::onEvents(Side, uint32_t) { advance(); }

void Listener::advance() {
  if (!open()) return;
  Loop::get().stopTicking(*this);
  passOnQueued();
  for (unsigned i = 0; i < kAcceptsPerTurn && !closed_; ++i) {
    Descriptor tcp = acceptOne();
    if (!tcp) return;
    take(std::move(tcp));
  }
  Loop::get().resume(*this);
}

// None if no caller waits.
Descriptor Listener::acceptOne() const {
  const auto lock = lockStandIns();
  // Taken first, so that a caller stays in the backlog when there is no descriptor to keep it under.
  Descriptor reserved = privateCopy(ends_.ours());
  for (;;) {
    const Descriptor tcp(libc().accept4(ends_.tcp(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!tcp && errno == EAGAIN) return {};
    if (!tcp && errno == ECONNABORTED) continue;
    checked(tcp.get());
    reserved = {};
    return privateCopy(tcp.get());
  }
}

void Listener::take(Descriptor tcp) {
  const Names names = Names::of(tcp.get());
  if (rules_.loopbackInClear && addressOf(names.own).loopback() && addressOf(names.peer).loopback()) {
    return enqueue(std::move(tcp), {names, false});
  }
  Loop::get().add(std::make_shared<Responder>(weak_from_this(), std::move(tcp), names, rules_.anyAddress));
}

void Listener::enqueue(Descriptor descriptor, const Accepted& accepted) {
  overflow_.emplace_back(std::move(descriptor), accepted);
  passOnQueued();
}

void Listener::noteLostOpening() {
  if (rules_.reportsLostOpening && !closed_) enqueue({}, {.error = ECONNRESET});
}

void Listener::passOnQueued() {
  for (; !overflow_.empty(); overflow_.pop_front()) {
    auto& [descriptor, accepted] = overflow_.front();
    QueueMessage message(accepted);
    cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
    *rights = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    const int number = descriptor.get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof number);
    if (!descriptor) message.header.msg_controllen = 0;
    // No event tells when the user's count of descriptors in flight falls below its limit.
    if (sendmsg(ends_.ours(), &message.header, MSG_NOSIGNAL | MSG_DONTWAIT) < 0) return Loop::get().startTicking(*this);
    closeAndForget(std::move(descriptor));
  }
}

bool Listener::open() {
  pollfd ours = {ends_.ours(), POLLRDHUP};
  if (!closed_ && poll(&ours, 1, 0) == 1) close();
  return !closed_;
}

// Callers in the backlog are told, as they would take a bare reset for a listener that is not guarded.
void Listener::close() {
  closed_ = true;
  Loop::get().finish(*this);
  Responder::turnAwayAllOf(*this);
  for (unsigned i = 0; i < SOMAXCONN; ++i) {
    const auto lock = lockStandIns();
    const Descriptor tcp(libc().accept4(ends_.tcp(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!tcp) break;
    sendBytes(tcp.get(), encodeAnswer(Answer::kClosed));
  }
  overflow_.clear();
  ends_.close();
}

bool Listener::serve(Request request, bool) {
  if (!open() || request != Request::kCloseAll) return true;
  // The stand-in stays as it is, or a thread in `accept` would fail while the process exits.
  Responder::turnAwayAllOf(*this);
  return true;
}

// Descriptors or memory have run out, which may pass.
void Listener::fail(const Error& cause) {
  warnOnce("the guard cannot accept on " + addressOf(ends_.standIn().names.own).text() + " for now", cause.what());
  Responder::evictOne();
  Loop::get().startTicking(*this);
}

// The thread may be cancelled here, as in `accept`, so no destructor closes anything.
int takeFromQueue(int standIn, Accepted& accepted) {
  // With no free descriptor, recvmsg would drop the connection where `accept` leaves it queued.
  const int spare = fcntl(standIn, F_DUPFD_CLOEXEC, 0);
  if (spare < 0) return -1;
  syscall(SYS_close, spare);
  QueueMessage message;
  const ssize_t got = recvmsg(standIn, &message.header, MSG_CMSG_CLOEXEC);
  if (got < 0) return -1;
  const cmsghdr* const rights = got > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
  if (!rights || rights->cmsg_len != CMSG_LEN(sizeof(int))) {
    errno = got == 0 ? EINVAL : message.accepted.error ? message.accepted.error : EMFILE;
    return -1;
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  accepted = message.accepted;
  return number;
}

}  // namespace hushring::guard
