// The socket calls, as the program's threads make them on stand-ins. Any other descriptor goes to libc.
#include <fcntl.h>
#include <netinet/tcp.h>

#include "guard/core/dialer.h"
#include "guard/core/evidence.h"
#include "guard/core/listener.h"
#include "mpi/start.h"

namespace hushring::guard {
namespace {

int failWith(int error) {
  errno = error;
  return -1;
}

// Closing a descriptor is a cancellation point, and a destructor that is cancelled ends the process.
class Uncancellable {
 public:
  Uncancellable() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  Uncancellable(const Uncancellable&) = delete;
  Uncancellable& operator=(const Uncancellable&) = delete;
  ~Uncancellable() { pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = 0;
};

template <class Body>
int translatingErrors(Body body) noexcept {
  const Uncancellable whole;
  try {
    return body();
  } catch (const std::system_error& error) {
    return failWith(error.code().value());
  } catch (const std::bad_alloc&) {
    return failWith(ENOMEM);
  } catch (const std::exception& error) {
    warnOnce("the guard refuses to open a socket", error.what());
    return failWith(EACCES);
  }
}

int giveName(const sockaddr_storage& name, socklen_t nameSize, sockaddr* into, socklen_t* size) {
  if (!into || !size) return failWith(EFAULT);
  std::memcpy(into, &name, std::min(*size, nameSize));
  *size = nameSize;
  return 0;
}

// The thread may not have closed a listener yet that the program has just closed.
template <class Call>
int retryingIfInUse(Call call) {
  if (const int result = call(); result == 0 || errno != EADDRINUSE) return result;
  Loop::await(Request::kFreePorts);
  return call();
}

// Puts `with` under the number of `socket`, with `flags` and the socket's time-outs.
void replace(int socket, const Descriptor& with, int flags) {
  copyTimeouts(socket, with.get());
  checked(fcntl(with.get(), F_SETFL, flags));
  checked(host().replace(socket, with.get()));
}

// Swaps the program's TCP socket for a stand-in, and hands the thread a source of type T.
template <class T, class... Arguments>
std::shared_ptr<StandIn> takeOver(StandInLock lock, int socket, int flags, SocketPair pair, StandIn::State state,
                                  const Names& names, Arguments... arguments) {
  auto standIn = std::make_shared<StandIn>(state, names);
  Descriptor tcp = privateCopy(socket);
  addStandIn(pair.theirs.get(), standIn);
  Loop& loop = Loop::start();
  replace(socket, pair.theirs, flags);
  pair.theirs = {};
  setOption(tcp.get(), SOL_SOCKET, SO_RCVLOWAT, 1);
  standIn->tcp = std::move(tcp);
  lock.unlock();
  loop.post(std::make_shared<T>(Ends(standIn, std::move(pair.ours)), arguments...));
  return standIn;
}

// After a failed `connect` the program gets its TCP socket back, as some call `connect` on it again.
int takeBackFailed(int socket, StandIn& standIn) {
  const auto lock = lockStandIns();
  if (findStandIn(socket).get() != &standIn) return standIn.error;  // another thread was first
  Descriptor tcp = std::exchange(standIn.tcp, {});
  if (!tcp) tcp = Descriptor(checked(::socket(standIn.names.own.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0)));
  replace(socket, tcp, checked(fcntl(socket, F_GETFL)));
  return standIn.error;
}

// What `connect` returns for a stand-in. `pending` is the errno of a socket that does not block.
int outcomeOfConnect(int socket, StandIn& standIn, int pending) {
  const bool blocks = !(checked(fcntl(socket, F_GETFL)) & O_NONBLOCK);
  // As in the kernel, a first call that does not block has no outcome, however fast that came.
  if (!blocks && (pending == EINPROGRESS || standIn.state == StandIn::kConnecting)) return failWith(pending);
  if (standIn.state == StandIn::kConnecting) {
    timeval timeout{};
    socklen_t size = sizeof timeout;
    libc().getsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, &size);
    if (!standIn.awaitSettled(timeout)) return -1;
  }
  if (standIn.state == StandIn::kFailed) return failWith(takeBackFailed(socket, standIn));
  return standIn.state == StandIn::kListening || standIn.reported.exchange(true) ? failWith(EISCONN) : 0;
}

int listenSealed(int socket, int /*backlog*/, ListenerRules rules) {
  return translatingErrors([&] {
    joinStats(jobKey());
    if (rules.anyAddress) noteStore();
    raiseDescriptorLimit();
    // The program's backlog is for its own pace of accepting, which no longer holds callers up.
    checked(retryingIfInUse([&] { return libc().listen(socket, INT32_MAX); }));
    const int flags = checked(fcntl(socket, F_GETFL));
    try {
      auto lock = lockStandIns();
      SocketPair pair = SocketPair::forListener();
      checked(fcntl(socket, F_SETFL, flags | O_NONBLOCK));
      takeOver<Listener>(std::move(lock), socket, flags, std::move(pair), StandIn::kListening, Names::of(socket),
                         rules);
    } catch (const std::exception&) {
      disconnect(socket);  // it must not listen in clear
      fcntl(socket, F_SETFL, flags);
      throw;
    }
    return 0;
  });
}

int connectSealed(int socket, const sockaddr* address, socklen_t size, bool anyAddress) {
  return translatingErrors([&] {
    joinStats(jobKey());
    raiseDescriptorLimit();
    const int flags = checked(fcntl(socket, F_GETFL));
    checked(fcntl(socket, F_SETFL, flags | O_NONBLOCK));
    if (libc().connect(socket, address, size) != 0 && errno != EINPROGRESS) {
      const int error = errno;
      fcntl(socket, F_SETFL, flags);
      return failWith(error);
    }
    std::shared_ptr<StandIn> standIn;
    try {
      setOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
      Names names = Names::of(socket);
      // Dialling the wildcard reaches the socket's own address.
      const bool wildcard = Address::from(*address).value_or(Address{}).ip == Address{}.ip;
      names.peer = wildcard ? names.own : sockaddr_storage{};
      std::memcpy(&names.peer, address,
                  wildcard ? offsetof(sockaddr_in, sin_addr) : std::min<size_t>(size, sizeof names.peer));
      auto lock = lockStandIns();
      SocketPair pair = SocketPair::forConnection(true);
      const size_t filler = pair.filler;
      standIn = takeOver<Dialer>(std::move(lock), socket, flags, std::move(pair), StandIn::kConnecting, names, filler,
                                 anyAddress);
    } catch (const std::exception&) {
      disconnect(socket);  // it must not connect in clear
      fcntl(socket, F_SETFL, flags);
      throw;
    }
    return outcomeOfConnect(socket, *standIn, EINPROGRESS);
  });
}

int connectAny(int socket, const sockaddr* address, socklen_t size) {
  const std::shared_ptr<StandIn> standIn = standInOf(socket);
  if (!standIn) return libc().connect(socket, address, size);
  return translatingErrors([&] { return outcomeOfConnect(socket, *standIn, EALREADY); });
}

int listenAny(int socket, int backlog) noexcept {
  const std::shared_ptr<StandIn> standIn = standInOf(socket);
  if (standIn) return standIn->state == StandIn::kListening ? 0 : failWith(EINVAL);
  return retryingIfInUse([&] { return libc().listen(socket, backlog); });
}

int bindAny(int socket, const sockaddr* address, socklen_t size) noexcept {
  return retryingIfInUse([&] { return libc().bind(socket, address, size); });
}

int acceptAny(int socket, sockaddr* address, socklen_t* size, int flags) {
  const std::shared_ptr<StandIn> listener = standInOf(socket);
  if (!listener || listener->state != StandIn::kListening) return libc().accept4(socket, address, size, flags);
  Accepted accepted{};
  const int number = takeFromQueue(socket, accepted);
  if (number < 0) return -1;
  return translatingErrors([&] {
    Descriptor descriptor(number);
    if (accepted.sealed) {
      // It is unknown in a forked child, and where the connection was over before it was accepted.
      const auto lock = lockStandIns();
      if (!findStandIn(number)) addStandIn(number, std::make_shared<StandIn>(StandIn::kConnected, accepted.names));
    } else if (!(flags & SOCK_CLOEXEC)) {
      fcntl(number, F_SETFD, 0);
    }
    copyTimeouts(socket, number);
    checked(fcntl(number, F_SETFL, flags & SOCK_NONBLOCK ? O_NONBLOCK : 0));
    if (address) giveName(accepted.names.peer, accepted.names.size(), address, size);
    std::construct_at(&descriptor);  // it is the program's now
    return number;
  });
}

int ownName(int socket, sockaddr* address, socklen_t* size) noexcept {
  const std::shared_ptr<StandIn> standIn = standInOf(socket);
  if (!standIn) return libc().getsockname(socket, address, size);
  return giveName(standIn->names.own, standIn->names.size(), address, size);
}

int peerName(int socket, sockaddr* address, socklen_t* size) noexcept {
  const std::shared_ptr<StandIn> standIn = standInOf(socket);
  if (!standIn) return libc().getpeername(socket, address, size);
  if (standIn->state != StandIn::kConnected) return failWith(ENOTCONN);
  return giveName(standIn->names.peer, standIn->names.size(), address, size);
}

// Runs `call` on the socket that an option belongs to. A fresh one serves where the TCP socket is gone.
template <class Call>
int onOwnerOfOption(int socket, int level, int option, Call call) {
  const std::shared_ptr<StandIn> standIn = standInOf(socket);
  if (!standIn || (level == SOL_SOCKET && belongsOnStandIn(option))) return call(socket);
  const auto lock = lockStandIns();
  if (standIn->tcp) return call(standIn->tcp.get());
  return call(Descriptor(checked(::socket(standIn->names.own.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0))).get());
}

int getOption(int socket, int level, int option, void* value, socklen_t* size) noexcept {
  return translatingErrors([&] {
    const int result = onOwnerOfOption(socket, level, option,
                                       [&](int owner) { return libc().getsockopt(owner, level, option, value, size); });
    if (result != 0 || level != SOL_SOCKET || option != SO_ERROR) return result;
    if (const std::shared_ptr<StandIn> standIn = standInOf(socket); standIn && standIn->state == StandIn::kFailed) {
      const int error = takeBackFailed(socket, *standIn);
      std::memcpy(value, &error, std::min<size_t>(*size, sizeof error));
    }
    return 0;
  });
}

int setAnyOption(int socket, int level, int option, const void* value, socklen_t size) noexcept {
  return translatingErrors([&] {
    return onOwnerOfOption(socket, level, option,
                           [&](int owner) { return libc().setsockopt(owner, level, option, value, size); });
  });
}

void drain(bool closing) { Loop::await(closing ? Request::kCloseAll : Request::kSendAll); }

constexpr Core kCore = {{acceptAny, bindAny, connectAny, peerName, ownName, getOption, listenAny, setAnyOption},
                        listenSealed,
                        connectSealed,
                        drain,
                        recordStats,
                        {mpi::admit, mpi::confirm, mpi::startWorld, mpi::endLastSession, mpi::allDelivered}};

}  // namespace
}  // namespace hushring::guard

const hushring::guard::Core* hushring_guard_core(const hushring::guard::Host* host) {
  if (std::string_view(host->version) != HUSHRING_VERSION) return nullptr;
  using namespace hushring::guard;
  setHost(*host);
  // After this no look-up of a stand-in can throw.
  return translatingErrors([] { return lockStandIns() ? 0 : -1; }) == 0 ? &kCore : nullptr;
}
