// A stand-in is the Unix socket that a covered library holds in the place of its TCP socket. The guard's thread has the
// other end, and the TCP socket.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "base/file.h"
#include "guard/core/process.h"
#include "net/transport/tcp/address.h"

namespace hushring::guard {

// What getsockname and getpeername give.
struct Names {
  sockaddr_storage own{}, peer{};

  static Names of(int tcp);
  socklen_t size() const { return own.ss_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in); }
};

Address addressOf(const sockaddr_storage& name);

struct StandIn {
  enum State : uint32_t { kListening, kConnecting, kConnected, kFailed };

  StandIn(State first, const Names& given) : state(first), names(given) {}
  // Leaves kConnecting, with the errno or zero, and wakes a blocking `connect`.
  void settle(int outcome);
  // Returns early as `connect` would: false with errno EINTR, or with EINPROGRESS after a timeout that is not zero.
  bool awaitSettled(timeval timeout) const;

  std::atomic<State> state;
  const Names names;
  int error = 0;                       // written before kFailed
  std::atomic<bool> reported = false;  // whether `connect` has returned its success
  Descriptor tcp;                      // under lockStandIns(); none once the connection is over, or in a forked child
};

// Guards the table of stand-ins and their TCP sockets. It also holds off fork(), which must not copy a descriptor that
// the child would not know to close.
class StandInMutex {
 public:
  void lock() {
    mutex_.lock();
    holder_ = pthread_self();
  }
  void unlock() {
    holder_ = {};
    mutex_.unlock();
  }
  bool heldByThisThread() const { return pthread_equal(holder_, pthread_self()); }

 private:
  std::mutex mutex_;
  std::atomic<pthread_t> holder_{};
};
using StandInLock = std::unique_lock<StandInMutex>;

// The first call may throw.
[[nodiscard]] StandInLock lockStandIns();
// Null if the descriptor is not a stand-in. Also null under the lock, where the call comes from a signal handler or
// from another preloaded library that wraps one of ours.
std::shared_ptr<StandIn> standInOf(int descriptor);

// These need that lock. Null if the descriptor is not a stand-in.
std::shared_ptr<StandIn> findStandIn(int descriptor);
void addStandIn(int descriptor, std::shared_ptr<StandIn> standIn);

// A copy that forked children close, with a number above those that select() can take.
Descriptor privateCopy(int descriptor);
// The guard holds two descriptors for each of the program's.
void raiseDescriptorLimit();

struct SocketPair {
  Descriptor theirs, ours;
  size_t filler = 0;  // how many bytes have been written into `theirs`

  static SocketPair forListener();
  // Closing `ours` resets `theirs` only while it has unread bytes, so one is written here and one always stays. With
  // `unwritable` there are enough to keep poll() from reporting POLLOUT, until dropFiller().
  static SocketPair forConnection(bool unwritable);
};

// Leaves one byte of the `bytes` that wait in our end.
void dropFiller(int ours, size_t bytes);

// Whether a SOL_SOCKET option governs the program's own reads and writes, and so belongs on the stand-in.
bool belongsOnStandIn(int option);
void copyTimeouts(int from, int to);
void setOption(int socket, int level, int option, int value);

// For a handshake's few bytes, for which a new socket always has room. A failure shows in reading.
inline void sendBytes(int tcp, ConstBytes bytes) {
  if (!bytes.empty()) send(tcp, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

// Ends the connection with a reset, and leaves the socket ready for another `connect`.
void disconnect(int tcp);

}  // namespace hushring::guard
