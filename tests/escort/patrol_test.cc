// The sweeper and the watchdog, step by step and then on their threads.
#include <future>

#include "fake_port.h"
#include "kernels/escort/monitor_threads.h"
#include "kernels/escort/sweeper.h"
#include "kernels/escort/watchdog.h"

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
  EXPECT_THAT(port.takeCalls(), IsEmpty());
  for (int i = 0; i < 3; ++i) sweeper.look({.posted = 1});
  EXPECT_THAT(port.takeCalls(), ElementsAre("sweeper"));
}

TEST_F(Sweeping, GivesAnEscortOneLookToTakeTheJob) {
  collective(lane);
  for (uint64_t job = 0; job < 5; ++job) sweeper.look({job + 1, job, job});
  EXPECT_FALSE(port.sweeping());
  sweeper.look({5, 4, 4});
  EXPECT_TRUE(port.sweeping());
}

TEST_F(Sweeping, LeavesABacklogToTheWorkerThatIsBusy) {
  for (int i = 0; i < 3; ++i) sweeper.look({9, 2, 1});
  EXPECT_FALSE(port.sweeping());
}

struct Watching : EscortFixture {
  static constexpr unsigned kPatience = 40;
  void tick(unsigned ticks) {
    for (unsigned i = 0; i < ticks; ++i) watchdog.tick();
  }
  Watchdog watchdog{escort, kPatience* Watchdog::kTick};
};

TEST_F(Watching, WaitingForAPeerIsNoStall) {
  collective(lane);
  escort.proxyWakes();
  tick(10 * kPatience);
  EXPECT_THAT(port.failures, IsEmpty());
  EXPECT_FALSE(watchdog.tick());
}

TEST_F(Watching, SlowProgressIsNoStall) {
  for (uint64_t job = 1; job < 10; ++job) {
    port.mailbox = {10, job, job};
    tick(kPatience - 1);
  }
  EXPECT_THAT(port.failures, IsEmpty());
}

TEST_F(Watching, ReportsAnUntakenJobOnce) {
  port.mailbox = {.posted = 1};
  tick(3 * kPatience);
  EXPECT_THAT(port.failures, ElementsAre(AllOf(HasSubstr("stalled for 1 s"), HasSubstr("no worker runs"),
                                               HasSubstr("HUSHRING_ENGINE=host"))));
}

TEST_F(Watching, ReportsAJobThatIsNeverFinished) {
  port.mailbox = {1, 1, 0};
  tick(kPatience + 1);
  EXPECT_THAT(port.failures, ElementsAre(HasSubstr("not finished")));
}

TEST_F(Watching, ReportsTheGapThoughTheMailboxIsEmpty) {
  thread.entersApi();
  thread.beforeLaunch(lane, nccl);
  tick(Escort::kRescueTicks);
  port.duringCall = [&] { tick(kPatience); };
  thread.afterLaunch();
  port.duringCall = [] {};
  EXPECT_THAT(port.failures, ElementsAre(AllOf(HasSubstr("cudaFree"), HasSubstr("HUSHRING_ENGINE=host"))));
}

TEST_F(Watching, StaysAwakeWhileTheSweeperMayBeBlocked) {
  port.sweeperAlive = true;
  EXPECT_TRUE(watchdog.tick());
}

// A mailbox that two threads may use.
class LivePort : public FakePort {
 public:
  MailboxActivity activity() const noexcept override { return {.posted = posted_}; }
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

struct Patrolling : testing::Test {
  LivePort port;
  std::array<EndWord, 4> words{};
  Escort escort{port, words};
};

TEST_F(Patrolling, PostWakesBothThreadsAndABlockedSweeperDoesNotSilenceTheWatchdog) {
  const std::shared_future<std::string> failure = port.failure.get_future();
  port.duringCall = [&] { failure.wait(); };
  const Patrol patrol(escort, 1ms);
  port.asleep.wait(false);
  port.post();
  EXPECT_THAT(failure.get(), HasSubstr("no worker runs"));
}

TEST_F(Patrolling, FailedLaunchOfASweeperFailsTheEngine) {
  port.duringCall = [] { throw Error(Error::kCuda, "no luck"); };
  const Patrol patrol(escort, 1h);
  port.post();
  EXPECT_THAT(port.failure.get_future().get(), HasSubstr("no luck"));
}

TEST_F(Patrolling, LaunchWakesTheRescue) {
  const Patrol patrol(escort, 1h);
  port.asleep.wait(false);
  Lane& lane = escort.open(true);
  lane.beforeLaunch(streamNumber(99));
  while (lane.state() != Lane::State::kDismissed) std::this_thread::sleep_for(1ms);
  EXPECT_EQ(port.workersOnDuty(), 0U);
}

}  // namespace
}  // namespace hushring::escort
