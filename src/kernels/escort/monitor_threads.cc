#include "kernels/escort/monitor_threads.h"

#include <sys/prctl.h>

#include "base/thread.h"
#include "kernels/escort/sweeper.h"
#include "kernels/escort/watchdog.h"

namespace hushring::escort {
namespace {

using namespace std::chrono_literals;

// The sweeper's polling period. A late send waits for at most two periods.
constexpr auto kBetweenLooks = 100us;
constexpr std::chrono::nanoseconds kTimerSlack = 10us;  // Linux's default would add half as much again
constexpr unsigned kIdleLooksBeforeSleep = 10;
constexpr auto kWaitAtStop = 1s;

}  // namespace

MonitorThreads::MonitorThreads(Escort& escort, std::chrono::milliseconds timeout) : escort_(escort) {
  escort.onActivity([this] { alertWatchdog(); });
  watchdog_ = startThread("hushring watch", [this, timeout] { watch(timeout); });
  try {
    sweeper_ = startThread("hushring sweep", [this] { sweep(); });
  } catch (...) {
    sweeperEnded_ = true;
    stop();
    watchdog_.join();
    throw;
  }
}

MonitorThreads::~MonitorThreads() {
  stop();
  sweeper_.join();
  watchdog_.join();
  escort_.onActivity([] {});
}

void MonitorThreads::stop() noexcept {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  escort_.cuda().wake();
  changed_.wait_for(lock, kWaitAtStop, [&] { return sweeperEnded_; });
}

void MonitorThreads::alertWatchdog() noexcept {
  if (alerted_.exchange(true)) return;
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

void MonitorThreads::sweep() {
  prctl(PR_SET_TIMERSLACK, kTimerSlack.count());
  CudaCalls& cuda = escort_.cuda();
  Sweeper sweeper(escort_);
  try {
    uint64_t posted = 0;
    for (unsigned idleLooks = 0; !stopping_ && !escort_.failed();) {
      const MailboxActivity mailbox = cuda.activity();
      const bool settled = mailbox.idle() || cuda.sweeper() == Presence::kQueued;
      idleLooks = settled && mailbox.posted == posted ? idleLooks + 1 : 0;
      posted = mailbox.posted;
      if (idleLooks >= kIdleLooksBeforeSleep) {
        cuda.waitForPost(posted);
        continue;
      }
      looking_ = true;
      if (!mailbox.idle()) alertWatchdog();
      sweeper.look(mailbox);
      looking_ = false;
      std::this_thread::sleep_for(kBetweenLooks);
    }
  } catch (...) {
    if (!stopping_) escort_.fail(currentError());
  }
  looking_ = false;
  const std::lock_guard lock(mutex_);
  sweeperEnded_ = true;
  changed_.notify_all();
}

void MonitorThreads::watch(std::chrono::milliseconds timeout) {
  Watchdog watchdog(escort_, timeout);
  while (!stopping_) {
    const bool alerted = alerted_.exchange(false);
    const bool looking = looking_;
    const bool busy = watchdog.tick() || alerted || looking;
    std::unique_lock lock(mutex_);
    if (!busy) changed_.wait(lock, [&] { return stopping_ || alerted_; });
    changed_.wait_for(lock, Escort::kTick, [&] { return stopping_.load(); });
  }
}

}  // namespace hushring::escort
