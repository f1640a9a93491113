// Which thread does a channel's work, and in which order.
#include <deque>

#include "harness/native/link.h"

namespace hushring::testing {
namespace {

// Each part keeps a helper until it is let go.
class Blocker final : public Task {
 public:
  Blocker(ThreadPool& threadPool, unsigned parts) : threadPool_(threadPool) { threadPool.submit(*this, parts); }
  ~Blocker() {
    letGo();
    threadPool_.withdraw(*this);
  }

  void awaitEntries(unsigned parts) const {
    waitUntil([&] { return entered_ == parts; });
  }
  void letGo() {
    held_ = false;
    held_.notify_all();
  }

 private:
  void runPart(unsigned) noexcept override {
    ++entered_;
    held_.wait(true);
  }

  ThreadPool& threadPool_;
  std::atomic<unsigned> entered_ = 0;
  std::atomic<bool> held_ = true;
};

struct Numbered final : Task {
  Numbered(std::vector<int>& into, int own) : order(into), number(own) {}
  void runPart(unsigned) noexcept override { order.push_back(number); }

  std::vector<int>& order;
  int number;
};

TEST(ThreadPool, RunsUrgentTasksFirstAndEachKindInOrder) {
  ThreadPool threadPool(1);
  Blocker blocker(threadPool, 1);
  blocker.awaitEntries(1);
  std::mt19937 random(5);
  for (int round = 0; round < 200; ++round) {
    std::vector<int> order;
    std::deque<Numbered> tasks;
    std::array<std::deque<int>, 2> waiting;  // ordinary, urgent
    for (int step = 0; step < 20; ++step) {
      const unsigned move = random() % 4;
      if (move < 2) {
        waiting[move].push_back(static_cast<int>(tasks.size()));
        Numbered& task = tasks.emplace_back(order, tasks.size());
        move ? threadPool.submitUrgent(task) : threadPool.submit(task, 1);
      } else if (std::deque<int>& some = waiting[random() % 2]; move == 2 && !some.empty()) {
        const auto victim = some.begin() + random() % some.size();
        threadPool.withdraw(tasks[*victim]);
        some.erase(victim);
      } else if (std::deque<int>& first = waiting[!waiting[1].empty()]; threadPool.help()) {
        EXPECT_EQ(order.back(), first.at(0));
        first.pop_front();
      }
    }
    order.clear();
    while (threadPool.help()) continue;
    waiting[1].insert(waiting[1].end(), waiting[0].begin(), waiting[0].end());
    ASSERT_EQ(order, std::vector(waiting[1].begin(), waiting[1].end()));
  }
}

Transport loopback(unsigned megabits) { return {.nics = {{"lo", {.ip = {127, 0, 0, 1}}, 0, megabits}}}; }

// One end has three helpers, which are all held, so that the test runs the pool's parts one by one.
struct HeldPool : ::testing::Test {
  static std::unique_ptr<Link> connected(const Settings& sending, const Settings& receiving) {
    auto link = std::make_unique<Link>(Link::Options{sending, receiving}, loopback(400'000), loopback(400'000));
    link->connect();
    return link;
  }

  static constexpr unsigned kHelpers = 3;
  const Settings many{.poolBytes = 32 << 20, .threads = kHelpers + 1, .sockets = 1},
      one{.poolBytes = 32 << 20, .threads = 1, .sockets = 1};
  Buffer message = randomBytes(512 << 10, 1);
};

TEST_F(HeldPool, TheCallerTakesNoPartAndTheFirstWriteOvertakesLaterSealing) {
  Buffer large(4 << 20);
  const auto link = connected(many, one);
  ThreadPool& threadPool = link->sending.threadPool();
  Blocker blocker(threadPool, kHelpers);
  blocker.awaitEntries(kHelpers);
  const Growth sealed(Counter::kSealedBytesHost), written(Counter::kWireBytesSent);
  Channel::Request* send = link->sender->post(kHost, large.data(), large.size(), kTag);
  for (int i = 0; i < 100; ++i) link->sender->test(*send);
  ASSERT_EQ(sealed(), 0);

  while (sealed() == 0 && threadPool.help()) link->sender->test(*send);
  ASSERT_GE(sealed(), 96 << 10);
  ASSERT_LT(sealed(), large.size() / 2);
  ASSERT_EQ(written(), 0);
  ASSERT_TRUE(threadPool.help());
  EXPECT_GT(written(), 0);
  link->sender.reset();
}

TEST_F(HeldPool, ReceivesThatAreOnlyPostedTakeNoThreadsFromOneThatHasArrived) {
  const auto partsWith = [&](size_t posted) {
    const auto link = connected(one, many);
    ThreadPool& threadPool = link->receiving.threadPool();
    Blocker blocker(threadPool, kHelpers);
    blocker.awaitEntries(kHelpers);
    std::vector<Buffer> buffers(posted, Buffer(message.size()));
    std::vector<Channel::Request*> receives;
    receives.reserve(buffers.size());
    for (Buffer& each : buffers) receives.push_back(link->receiver->post(kHost, each.data(), each.size(), kTag));
    EXPECT_EQ(outcomeOf(*link->sender, message), "no error");
    const Growth read(Counter::kWireBytesReceived);
    unsigned cipherParts = 0;
    waitUntil([&] {
      const uint64_t before = read();
      cipherParts += threadPool.help() && read() == before;
      return link->receiver->test(*receives[0]).has_value();
    });
    link->receiver.reset();
    return cipherParts;
  };
  EXPECT_EQ(partsWith(8), partsWith(1));
}

TEST(Threads, GrowWithTheCoresAndDriveSeveralSocketsOnALinkOfUnknownSpeed) {
  const auto on = [](unsigned cores, unsigned megabits) {
    Network network({}, std::nullopt, loopback(megabits), cores);
    return std::pair(network.threadPool().helpers() + 1, network.socketsFor(0));
  };
  EXPECT_EQ(on(2, 0), std::pair(1U, 1U));
  EXPECT_EQ(on(16, 0), std::pair(15U, 4U));
  EXPECT_EQ(on(16, 10'000), std::pair(15U, 1U));
  EXPECT_EQ(on(224, 50'000), std::pair(32U, 2U));
}

}  // namespace
}  // namespace hushring::testing
