#include "base/thread.h"

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <csignal>

#include "base/error.h"
#include "base/log.h"

namespace hushring {
namespace {

// Blocks signals around the creation of a thread, which inherits its creator's mask.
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

// The last generation number handed out. A child inherits it, so its own number exceeds those of its ancestors.
std::atomic<unsigned> lastGeneration;

// This process's generation number, or zero before its first ForkMark. MADV_WIPEONFORK clears it in any child, even one
// made by _Fork or clone, which run no atfork handlers. The handler below covers kernels without that flag.
std::atomic<unsigned>& generation() {
  static std::atomic<unsigned>& word = []() -> std::atomic<unsigned>& {
    void* const page = mmap(nullptr, sizeof word, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) throw std::bad_alloc();
    madvise(page, sizeof word, MADV_WIPEONFORK);
    return *new (page) std::atomic<unsigned>;
  }();
  return word;
}

}  // namespace

ForkMark::ForkMark() : forks_(generation()) {
  static const int status = pthread_atfork(nullptr, nullptr, [] { generation() = 0; });
  if (status != 0) throw std::bad_alloc();
  if (forks_ == 0 && generation().compare_exchange_strong(forks_, ++lastGeneration)) forks_ = generation();
}

bool ForkMark::inherited() const noexcept { return forks_ != generation().load(std::memory_order_relaxed); }

void ForkMark::requireSameProcess(const char* what) const {
  if (inherited()) throw Error(Error::kUsage, "a forked process cannot use its parent's ", what);
}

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
