#include "kernels/helper/helper_process.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <csignal>
#include <cstring>

#include "base/awake_timer.h"
#include "base/children.h"
#include "base/write_signals.h"
#include "kernels/helper/spawn.h"

namespace hushring::helper {
namespace {

// The same on every architecture. RHEL 8's headers lack them.
constexpr long kPidfdSendSignal = 424, kPidfdOpen = 434;
// A context can take many seconds while all of a node's ranks are making theirs.
constexpr std::chrono::milliseconds kLeastTimeToStart = std::chrono::minutes(1);
constexpr int kMillisecondsToDie = 5000;

// The very file that this process has loaded, wherever it found it.
std::string driverPath() {
  std::string path = "libcuda.so.1";
  if (void* const driver = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
    if (link_map* loaded = nullptr; dlinfo(driver, RTLD_DI_LINKMAP, &loaded) == 0) path = loaded->l_name;
    dlclose(driver);
  }
  return path;
}

void require(bool holds, const char* step) {
  if (!holds) throw Error(Error::kSystem, "cannot ", step, " for the copy helper: ", describeErrno());
}

}  // namespace

HelperProcess::HelperProcess(const std::string& program, ConstBytes gpuUuid, std::chrono::milliseconds timeout)
    : timeout_(timeout), file_(keptFromChildren([] { return memfd_create("hushring-helper", MFD_CLOEXEC); })) {
  const WriteSignalsDropped dropped;
  require(file_ && ftruncate(file_.get(), kSharedBytes) == 0, "make memory");
  const flock lock{.l_type = F_WRLCK, .l_whence = SEEK_SET};
  require(fcntl(file_.get(), F_SETLK, &lock) == 0, "lock memory");
  void* const memory = mmap(nullptr, kSharedBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  require(memory != MAP_FAILED, "map memory");
  shared_ = {static_cast<uint8_t*>(memory), {kSharedBytes}};
  for (const int advice : {MADV_DONTFORK, MADV_DONTDUMP}) madvise(memory, kSharedBytes, advice);

  auto [ours, theirs] = socketPairKeptFromChildren(SOCK_SEQPACKET);
  require(bool(ours), "make a socket");
  socket_ = std::move(ours);
  spawn({program, kVersion, driverPath()}, std::move(theirs));
  Order start{Order::kStart};
  std::ranges::copy(gpuUuid, start.handle.begin());
  send(start, file_.get());
}

void HelperProcess::awaitStart() {
  const std::lock_guard lock(mutex_);
  try {
    id_ = static_cast<pid_t>(receive(std::max(timeout_, kLeastTimeToStart)));
  } catch (const Error& error) {
    throw Error(error.kind(), "at its start, ", error.what());
  }
  // The helper is not our child, so its id is free for another process as soon as it ends.
  pidfd_ = Descriptor(static_cast<int>(syscall(kPidfdOpen, id_, 0)));
  if (hasEnded(0)) lose("has ended");
}

// The socket alone would not tell if a child of a bare clone() had inherited the helper's end.
bool HelperProcess::hasEnded(int milliseconds) const {
  pollfd watched[] = {{socket_.get(), POLLRDHUP, 0}, {pidfd_.get(), POLLIN, 0}};
  return poll(watched, std::size(watched), milliseconds) > 0;
}

// Before Linux 5.3 there is no pidfd, and the open socket vouches for the id.
void HelperProcess::terminate() const {
  const bool signalled = pidfd_ ? syscall(kPidfdSendSignal, pidfd_.get(), SIGKILL, nullptr, 0) == 0
                                : id_ > 0 && !hasEnded(0) && kill(id_, SIGKILL) == 0;
  if (signalled) hasEnded(kMillisecondsToDie);
}

uint64_t HelperProcess::ask(const Order& order, int descriptor) {
  mark_.requireSameProcess("copy helper");
  const std::lock_guard lock(mutex_);
  if (lost_) throw Error(*lost_);
  send(order, descriptor);
  return receive(timeout_);
}

// It cannot block, as one order at most is on its way. If the helper has gone, receive() says so, or says why.
void HelperProcess::send(const Order& order, int descriptor) {
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof descriptor)]{};
  iovec body{const_cast<Order*>(&order), sizeof order};
  msghdr message{.msg_iov = &body, .msg_iovlen = 1};
  if (descriptor >= 0) {
    message.msg_control = control;
    message.msg_controllen = sizeof control;
    const cmsghdr header{.cmsg_len = CMSG_LEN(sizeof descriptor), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(control, &header, sizeof header);
    std::memcpy(control + CMSG_LEN(0), &descriptor, sizeof descriptor);
  }
  const bool sent = sendmsg(socket_.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0;
  require(sent || errno == EPIPE || errno == ECONNRESET, "send an order");
}

uint64_t HelperProcess::receive(std::chrono::milliseconds timeout) {
  Reply reply;
  pollfd watched[] = {{socket_.get(), POLLIN, 0}, {pidfd_.get(), POLLIN, 0}};
  for (AwakeTimer timer(timeout);;) {
    poll(watched, std::size(watched), static_cast<int>(timer.nextWait().count()));
    const ssize_t got = recv(socket_.get(), &reply, sizeof reply, MSG_DONTWAIT);
    if (got == sizeof reply) break;
    // A reset means that it left an order unread, and comes before any reply that it did send.
    if (got >= 0 || (errno != EAGAIN && errno != EINTR && errno != ECONNRESET)) lose("has ended");
    if (watched[1].revents != 0) lose("has ended");
    if (!timer.expired()) continue;
    terminate();
    lose(concat("did not answer within ", std::chrono::duration<double>(timeout).count(), " s"));
  }
  reply.error.back() = '\0';
  if (reply.error[0]) throw Error(Error::kCuda, "the copy helper failed: ", printable(reply.error.data()));
  return reply.value;
}

void HelperProcess::lose(const std::string& how) {
  shutdown(socket_.get(), SHUT_RDWR);
  throw Error(lost_.emplace(Error::kSystem, "the copy helper ", how));
}

}  // namespace hushring::helper
