// A warm communicator takes nothing from the heap, even for more operations at once than it has met before.
#include <future>

#include "coll/communicator.h"
#include "host/link.h"
#include "support/allocations.h"

namespace hushring::testing {
namespace {

// One rank, which has sent to itself on each lane in turn.
class Backlog : public ::testing::Test {
 protected:
  static constexpr uint16_t kLanes = 8;

  Backlog() {
    for (uint16_t lane = 0; lane < kLanes; ++lane) {
      sends[lane].kind = Operation::Kind::kSend;
      receives[lane].kind = Operation::Kind::kReceive;
      sends[lane].route = receives[lane].route = {0, lane};
      communicator.run(sends[lane]);
      communicator.run(receives[lane]);
    }
    EXPECT_GT(takeAllocationCount(), 0U) << "allocations are not being counted";
  }

  size_t allocationsToStartEveryReceive() {
    takeAllocationCount();
    for (Operation& receive : receives) communicator.start(receive);
    return takeAllocationCount();
  }

  void TearDown() override {
    for (uint16_t lane = 0; lane < kLanes; ++lane) {
      communicator.run(sends[lane]);
      communicator.wait(receives[lane]);
      EXPECT_FALSE(sends[lane].error || receives[lane].error);
    }
  }

  const Identity identity{.rank = 0, .ranks = 1, .key = JobKey::generate()};
  Network network = loopbackNetwork({.poolBytes = 8 << 20}, identity.key);
  std::array<Operation, kLanes> sends, receives;
  Communicator communicator = [&] {
    Seat seat(network, 0, identity, "a", {});
    const MemberTable table = {seat.row.encode()};
    return Communicator(identity, std::move(seat), table, network.hostWorkspace(), nullptr, {.polledByCaller = true});
  }();
};

TEST_F(Backlog, OnManyRoutesAllocatesNothing) { EXPECT_EQ(allocationsToStartEveryReceive(), 0U); }

TEST_F(Backlog, BehindAnotherThreadAllocatesNothing) {
  std::atomic<bool> driving = false, released = false;
  Operation obstacle;
  obstacle.kind = Operation::Kind::kSend;
  obstacle.route = {0, kLanes};
  obstacle.ready = [&] {
    driving = true;
    waitUntil([&] { return released.load(); });
    return true;
  };
  auto driver = std::async(std::launch::async, [&] { communicator.run(obstacle); });
  waitUntil([&] { return driving.load(); });
  EXPECT_EQ(allocationsToStartEveryReceive(), 0U);
  released = true;
  driver.get();
}

}  // namespace
}  // namespace hushring::testing
