#include "base/thread.h"

#include <pthread.h>

#include <atomic>
#include <csignal>

#include "base/log.h"

namespace hushring {
namespace {

// A new thread inherits the mask of its creator.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

std::atomic<unsigned> forks;

}  // namespace

ForkMark::ForkMark() : forks_(forks) {
  static const int status = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  if (status != 0) throw std::bad_alloc();
}

bool ForkMark::inherited() const noexcept { return forks_ != forks.load(std::memory_order_relaxed); }

std::thread startThread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    try {
      body();
    } catch (const std::exception& error) {
      logWarning("thread ", name, " ended: ", error.what());
    }
  });
}

}  // namespace hushring
