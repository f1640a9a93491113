#include "guard/core/stand_in.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <climits>
#include <filesystem>
#include <set>
#include <unordered_map>
#include <vector>

#include "base/children.h"
#include "base/error.h"
#include "base/thread.h"

namespace hushring::guard {
namespace {

// Asked for each way of a stand-in. The kernel grants twice the smaller of this and net.core.wmem_max.
constexpr int kBufferBytes = 512 << 10;
// poll() reports POLLOUT while at most a quarter of the buffer is in use, and the byte that stays can hold 40 KiB.
constexpr int kLeastBufferBytes = 192 << 10;
constexpr size_t kSweepSlack = 256;

struct Table {
  StandInMutex mutex;
  std::unordered_map<ino_t, std::shared_ptr<StandIn>> standIns;
  size_t sweepAt = kSweepSlack;
};

Table& table();

// The parent's thread goes on serving what the child has inherited.
void forgetInChild() {
  for (const auto& [inode, standIn] : table().standIns) {
    std::construct_at(&standIn->tcp);  // keptFromChildren has closed it
    if (standIn->state == StandIn::kConnecting) standIn->state = StandIn::kConnected;
  }
  table().mutex.unlock();
}

Table& table() {
  static Table* const instance = [] {
    guardAgainstForks();   // first, so that fork() takes its lock after ours
    const ForkMark first;  // it registers a handler too, which some releases of glibc cannot do under our lock
    auto* const made = new Table;
    if (pthread_atfork([] { table().mutex.lock(); }, [] { table().mutex.unlock(); }, forgetInChild) != 0) {
      throw std::bad_alloc();
    }
    return made;
  }();
  return *instance;
}

// Zero for what is no socket.
ino_t inodeOf(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

// A connection's names outlive it, and nothing tells when the program closes the stand-in of one that is over.
void sweep() {
  std::error_code error;
  std::set<ino_t> open;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    // By its path, since another thread may be opening or closing the descriptor.
    if (struct stat status{}; stat(entry.path().c_str(), &status) == 0 && S_ISSOCK(status.st_mode)) {
      open.insert(status.st_ino);
    }
  }
  if (!error)
    std::erase_if(table().standIns, [&](const auto& each) { return !each.second->tcp && !open.contains(each.first); });
  table().sweepAt = 2 * table().standIns.size() + kSweepSlack;
}

SocketPair makePair(int type) {
  int ends[2];
  checked(socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends));
  Descriptor theirs(ends[0]);
  const Descriptor ours(ends[1]);
  return {std::move(theirs), privateCopy(ours.get())};
}

}  // namespace

Names Names::of(int tcp) {
  Names names;
  socklen_t size = sizeof names.own;
  checked(libc().getsockname(tcp, reinterpret_cast<sockaddr*>(&names.own), &size));
  libc().getpeername(tcp, reinterpret_cast<sockaddr*>(&names.peer), &size);
  return names;
}

Address addressOf(const sockaddr_storage& name) {
  return Address::from(reinterpret_cast<const sockaddr&>(name)).value_or(Address{});
}

void StandIn::settle(int outcome) {
  error = outcome;
  state = outcome ? kFailed : kConnected;
  syscall(SYS_futex, &state, FUTEX_WAKE_PRIVATE, INT_MAX);
}

// Like a socket, and unlike poll(), a futex obeys SA_RESTART unless it has a timeout.
bool StandIn::awaitSettled(timeval timeout) const {
  const timespec limit = {timeout.tv_sec, timeout.tv_usec * 1000};
  while (state == kConnecting) {
    if (syscall(SYS_futex, &state, FUTEX_WAIT_PRIVATE, kConnecting, limit.tv_sec || limit.tv_nsec ? &limit : nullptr) ==
            0 ||
        errno == EAGAIN)
      continue;
    if (errno == ETIMEDOUT) errno = EINPROGRESS;
    return false;
  }
  return true;
}

StandInLock lockStandIns() { return StandInLock(table().mutex); }

std::shared_ptr<StandIn> standInOf(int descriptor) {
  if (table().mutex.heldByThisThread()) return nullptr;
  const auto lock = lockStandIns();
  return findStandIn(descriptor);
}

std::shared_ptr<StandIn> findStandIn(int descriptor) {
  const auto found = table().standIns.find(inodeOf(descriptor));
  return found == table().standIns.end() ? nullptr : found->second;
}

void addStandIn(int descriptor, std::shared_ptr<StandIn> standIn) {
  if (table().standIns.size() >= table().sweepAt) sweep();
  table().standIns[inodeOf(descriptor)] = std::move(standIn);
}

Descriptor privateCopy(int descriptor) {
  Descriptor copy = keptFromChildren([&] {
    const int high = fcntl(descriptor, F_DUPFD_CLOEXEC, FD_SETSIZE);
    return high >= 0 ? high : fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  });
  checked(copy.get());
  return copy;
}

void raiseDescriptorLimit() {
  [[maybe_unused]] static const bool raised = [] {
    rlimit limit{};
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return false;
    limit.rlim_cur = std::min(limit.rlim_max, 3 * limit.rlim_cur);
    return setrlimit(RLIMIT_NOFILE, &limit) == 0;
  }();
}

SocketPair SocketPair::forListener() { return makePair(SOCK_SEQPACKET); }

SocketPair SocketPair::forConnection(bool unwritable) {
  SocketPair pair = makePair(SOCK_STREAM);
  for (const Descriptor* end : {&pair.theirs, &pair.ours}) setOption(end->get(), SOL_SOCKET, SO_SNDBUF, kBufferBytes);
  int granted = 0;
  socklen_t size = sizeof granted;
  checked(libc().getsockopt(pair.theirs.get(), SOL_SOCKET, SO_SNDBUF, &granted, &size));
  if (granted < kLeastBufferBytes) {
    throw Error(Error::kSystem, "net.core.wmem_max is ", granted / 2, ", and the guard needs ", kLeastBufferBytes / 2);
  }
  static char zeros[kBufferBytes / 2];
  const size_t wanted = unwritable ? std::min<size_t>(granted / 4, sizeof zeros) : 1;
  pair.filler = checked(send(pair.theirs.get(), zeros, wanted, MSG_DONTWAIT | MSG_NOSIGNAL));
  return pair;
}

void dropFiller(int ours, size_t bytes) {
  char dropped[32 << 10];
  for (ssize_t got = 0; bytes > 1; bytes -= got) {
    got = recv(ours, dropped, std::min(bytes - 1, sizeof dropped), MSG_DONTWAIT);
    if (got <= 0) throw Error(Error::kSystem, "cannot read from a stand-in: ", describeErrno());
  }
}

bool belongsOnStandIn(int option) {
  // A stand-in refuses SO_ZEROCOPY, as it would send no completions.
  return option == SO_RCVTIMEO || option == SO_SNDTIMEO || option == SO_RCVLOWAT || option == SO_ERROR ||
         option == SO_ZEROCOPY;
}

void copyTimeouts(int from, int to) {
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    timeval value{};
    socklen_t size = sizeof value;
    if (libc().getsockopt(from, SOL_SOCKET, option, &value, &size) == 0)
      libc().setsockopt(to, SOL_SOCKET, option, &value, size);
  }
}

void setOption(int socket, int level, int option, int value) {
  libc().setsockopt(socket, level, option, &value, sizeof value);
}

void disconnect(int tcp) {
  const sockaddr nowhere{.sa_family = AF_UNSPEC};
  // Whatever happens, the program must not get back a socket that carries its bytes in clear.
  if (libc().connect(tcp, &nowhere, sizeof nowhere) != 0) shutdown(tcp, SHUT_RDWR);
  int error = 0;
  socklen_t size = sizeof error;
  libc().getsockopt(tcp, SOL_SOCKET, SO_ERROR, &error, &size);
}

}  // namespace hushring::guard
