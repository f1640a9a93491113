// The sweeper and the watchdog, step by step and then on their threads.
#include "kernels/escort/monitor_threads.h"

#include <future>

#include "kernels/escort/sweeper.h"
#include "kernels/escort/watchdog.h"
#include "unit/escort/fake_cuda.h"

namespace hushring::escort {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

struct Sweeping : EscortFixture {
  Sweeper sweeper{escort};
};

TEST_F(Sweeping, LaunchesAtOnceWhenNoWorkerCanComeAndOnlyOneAtATime) {
  sweeper.look({});
  EXPECT_THAT(cuda.takeCalls(), IsEmpty());
  for (int i = 0; i < 3; ++i) sweeper.look({.posted = 1});
  EXPECT_THAT(cuda.takeCalls(), ElementsAre("sweeper"));
}

TEST_F(Sweeping, GivesAnEscortOneLookToTakeTheJob) {
  launch(commState);
  for (uint64_t job = 0; job < 5; ++job) sweeper.look({job + 1, job, job});
  EXPECT_FALSE(cuda.sweeping());
  sweeper.look({5, 4, 4});
  EXPECT_TRUE(cuda.sweeping());
}

TEST_F(Sweeping, LeavesAJobToAWorkerThatRuns) {
  words[0].status = runningStatus(launch(commState));
  for (int i = 0; i < 3; ++i) sweeper.look({.posted = 1});
  EXPECT_FALSE(cuda.sweeping());
}

TEST_F(Sweeping, LeavesABacklogToTheWorkerThatIsBusy) {
  for (int i = 0; i < 3; ++i) sweeper.look({9, 2, 1});
  EXPECT_FALSE(cuda.sweeping());
}

struct Watching : EscortFixture {
  static constexpr unsigned kPatience = 40;
  void tick(unsigned ticks) {
    for (unsigned i = 0; i < ticks; ++i) watchdog.tick();
  }
  Watchdog watchdog{escort, kPatience* Escort::kTick};
};

TEST_F(Watching, WaitingForAPeerIsNoStall) {
  words[0].launches.reached = launch(commState);
  tick(10 * kPatience);
  EXPECT_THAT(cuda.failures, IsEmpty());
  EXPECT_FALSE(watchdog.tick());
}

TEST_F(Watching, SlowProgressIsNoStall) {
  for (uint64_t job = 1; job < 10; ++job) {
    cuda.mailbox = {10, job, job, 1};
    tick(kPatience - 1);
  }
  EXPECT_THAT(cuda.failures, IsEmpty());
}

TEST_F(Watching, WithoutAHelperReportsAnUntakenJobOnce) {
  cuda.mailbox = {.posted = 1, .tickets = 1};
  tick(3 * kPatience);
  EXPECT_THAT(cuda.failures, ElementsAre(AllOf(HasSubstr("stalled for 1 s"), HasSubstr("no worker runs"),
                                               HasSubstr("HUSHRING_ENGINE=host"))));
}

TEST_F(Watching, ReportsAJobThatIsNeverFinished) {
  escort.noteHelper();
  cuda.mailbox = {1, 1, 0, 1};
  tick(kPatience + 1);
  EXPECT_THAT(cuda.failures, ElementsAre(HasSubstr("not finished")));
}

TEST_F(Watching, LeavesAnUntakenJobToTheHelper) {
  escort.noteHelper();
  cuda.mailbox = {.posted = 1, .tickets = 1};
  tick(3 * kPatience);
  EXPECT_THAT(cuda.failures, IsEmpty());
}

TEST_F(Watching, SleepsOverJobsThatNobodyWaitsFor) {
  cuda.mailbox = {.posted = 1};
  EXPECT_FALSE(watchdog.tick());
}

// A mailbox that two threads may use.
class LivePort : public FakeCuda {
 public:
  MailboxActivity activity() const noexcept override { return {.posted = posted_, .tickets = posted_}; }
  void waitForPost(uint64_t posted) noexcept override {
    std::unique_lock lock(mutex_);
    asleep = true;
    asleep.notify_all();
    changed_.wait(lock, [&] { return posted_ > posted || woken_; });
  }
  void wake() noexcept override {
    const std::lock_guard lock(mutex_);
    woken_ = true;
    changed_.notify_all();
  }
  void post() {
    const std::lock_guard lock(mutex_);
    ++posted_;
    changed_.notify_all();
  }
  void fail(const Error& error) noexcept override { failure.set_value(error.what()); }

  std::atomic<bool> asleep = false;
  std::promise<std::string> failure;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<uint64_t> posted_ = 0;
  bool woken_ = false;
};

struct Monitoring : testing::Test {
  LivePort cuda;
  CommWords words{};
  CommCounters counters{};
  Escort escort{cuda, {&words, 1}, &counters};
};

TEST_F(Monitoring, PostWakesBothThreadsAndABlockedSweeperDoesNotSilenceTheWatchdog) {
  const std::shared_future<std::string> failure = cuda.failure.get_future();
  cuda.duringCall = [&] { failure.wait(); };
  const MonitorThreads monitors(escort, 1ms);
  cuda.asleep.wait(false);
  cuda.post();
  EXPECT_THAT(failure.get(), HasSubstr("no worker runs"));
}

TEST_F(Monitoring, FailedLaunchOfASweeperFailsTheEngine) {
  cuda.duringCall = [] { throw Error(Error::kCuda, "no luck"); };
  const MonitorThreads monitors(escort, 1h);
  cuda.post();
  EXPECT_THAT(cuda.failure.get_future().get(), HasSubstr("no luck"));
}

TEST_F(Monitoring, LaunchWakesTheWatchdogWhichReleasesItsWorker) {
  const MonitorThreads monitors(escort, 1h);
  cuda.asleep.wait(false);
  escort.add({});
  const uint32_t queued = escort.open(1, true).beforeLaunch(streamNumber(99));
  const auto reached = [&] { return std::atomic_ref(words.launches.reached).load(); };
  for (int i = 0; i < 6000 && reached() == 0; ++i) std::this_thread::sleep_for(10ms);
  EXPECT_TRUE(comesAfter(reached(), queued));
}

}  // namespace
}  // namespace hushring::escort
