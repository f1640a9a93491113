// A workspace of the default size, with the connections of a large all-to-all.
#include "net/channel/workspace.h"

#include <gtest/gtest.h>

#include <deque>
#include <set>
#include <thread>

#include "base/settings.h"
#include "kernels/device_engine.h"

namespace hushring {
namespace {

// One each way for each peer, and a thousand for rings and trees.
constexpr size_t kConnectionsOfARank = 2 * 4095 + 1000;

// What a channel has of its workspace. It sits on all the staging slots that it can get, as if its peer were late.
struct Stuck {
  explicit Stuck(Workspace& first) : Stuck(first.reserve()) {}
  explicit Stuck(const Workspace::Reservation& reservation) : workspace(*reservation), account(workspace.pool) {
    count = account.take(stagingSlots, 1);
  }
  ~Stuck() { account.give(std::span(stagingSlots).first(count)); }

  Workspace& workspace;
  StagingPool::Account account;
  std::array<StagingPool::StagingSlot, kMaxChunkSegments> stagingSlots{};
  size_t count = 0;
};

void expectStagingSlotsOfTheirOwn(const std::deque<Stuck>& connections, std::set<const uint8_t*>& taken) {
  for (const Stuck& each : connections) {
    ASSERT_GT(each.count, 0);
    const Bytes pool = each.workspace.pool.memory();
    for (const StagingPool::StagingSlot stagingSlot : std::span(each.stagingSlots).first(each.count)) {
      const uint8_t* const address = each.workspace.pool.address(stagingSlot);
      ASSERT_TRUE(address >= pool.data() && address + kStagingSlotBytes <= pool.data() + pool.size());
      ASSERT_TRUE(taken.insert(address).second);
    }
  }
}

TEST(Growth, TheHostAdmitsEightRanksOf4096ThatConnectAtOnce) {
  ThreadPool threadPool(0);
  const Pages staging = mapPages(Settings().poolBytes, "staging");
  Workspace workspace(bytesOf(staging), threadPool);
  std::set<const uint8_t*> taken;
  std::array<std::deque<Stuck>, 8> ranks;
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks.size());
    for (std::deque<Stuck>& rank : ranks) {
      threads.emplace_back([&] {
        while (rank.size() < kConnectionsOfARank) rank.emplace_back(workspace);
      });
    }
  }
  for (const std::deque<Stuck>& rank : ranks) expectStagingSlotsOfTheirOwn(rank, taken);

  for (std::deque<Stuck>& rank : ranks) rank.clear();
  EXPECT_EQ(&Stuck(workspace).workspace, &workspace) << "the first pool is used again";
}

class GrowthOnAGpu : public testing::Test {
 protected:
  ThreadPool threadPool_{0};
  DeviceEngine engine_{0, Settings().poolBytes};
  size_t pinned_ = 0;
  Workspace workspace_{engine_.staging(), threadPool_, &engine_, Exposure::kPrivate,
                       StagingGrowth{[this](size_t stagingSlots) {
                                       pinned_ += stagingSlots * kStagingSlotBytes;
                                       return engine_.extendStaging(stagingSlots);
                                     },
                                     true}};
  std::deque<Stuck> connections_;
};

TEST_F(GrowthOnAGpu, AdmitsARankOf4096AndPinsOnlyWhenItMust) {
  std::vector<std::unique_ptr<Engine::Key>> keys;
  while (connections_.size() < kConnectionsOfARank) {
    workspace_.keepRoom();
    connections_.emplace_back(workspace_);
    for (int i = 0; i < 2; ++i) keys.push_back(engine_.prepare(TrafficKey{}));
    if (connections_.size() == 1024) {
      EXPECT_EQ(pinned_, 0);
    }
  }
  EXPECT_LT(pinned_, 400 << 20);
  std::set<const uint8_t*> taken;
  expectStagingSlotsOfTheirOwn(connections_, taken);

  // The worker and the host engine find the newest staging slot where its pool says.
  const Stuck& last = connections_.back();
  const PinnedMemory<uint8_t> plain = allocatePinned<uint8_t>(200);
  std::fill_n(plain.get(), 100, 7);
  const auto ticket =
      engine_.start(Engine::Operation::kSeal, *keys.back(), {plain.get(), 100, 0, 0, true, last.stagingSlots}, 1);
  ASSERT_TRUE(ticket);
  const CudaStream stream = makeUrgentStream();
  engine_.launchSweeper(stream.get());
  checkCuda(cudaStreamSynchronize(stream.get()), "running the worker");
  ASSERT_EQ(engine_.poll(ticket.value_or(0)), Engine::Outcome::kDone);
  const uint8_t* const text = last.workspace.pool.address(last.stagingSlots[0]) + kSlotTextOffset;
  EXPECT_LT(std::count(text, text + 100, 0), 10);
  HostEngine& host = last.workspace.host;
  const Chunk opened{plain.get() + 100, 100, 0, 0, true, last.stagingSlots};
  const auto opening = host.start(Engine::Operation::kOpen, *host.prepare(TrafficKey{}), opened, 0);
  ASSERT_TRUE(opening);
  ASSERT_EQ(host.poll(opening.value_or(0)), Engine::Outcome::kDone);
  EXPECT_EQ(std::count(plain.get(), plain.get() + 200, 7), 200);
}

TEST_F(GrowthOnAGpu, AConnectionThatMayNotCallCudaMeetsTheLimitInstead) {
  while (connections_.size() < workspace_.pool.reservedSlots()) connections_.emplace_back(workspace_);
  EXPECT_THROW(connections_.emplace_back(workspace_), Error);
  EXPECT_EQ(pinned_, 0);
  workspace_.keepRoom();
  EXPECT_NO_THROW(connections_.emplace_back(workspace_));
}

}  // namespace
}  // namespace hushring
