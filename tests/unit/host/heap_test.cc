// A warm communicator needs no heap for more operations at once than it has met, and a failure needs none to be final.
#include <future>

#include "coll/communicator.h"
#include "harness/native/allocations.h"
#include "harness/native/link.h"

namespace hushring::testing {
namespace {

class OneRank : public ::testing::Test {
 protected:
  const Identity identity{.rank = 0, .ranks = 1, .key = JobKey::generate()};
  Network network = loopbackNetwork({.poolBytes = 8 << 20}, identity.key);
  Communicator communicator = [&] {
    LocalMember local(network, 0, identity, "a", {});
    const MemberTable table = {local.row.encode()};
    return Communicator(identity, std::move(local), table, network.hostWorkspace(), nullptr, {.polledByCaller = true});
  }();
};

// The rank has sent to itself on each lane in turn.
class Backlog : public OneRank {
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

  std::array<Operation, kLanes> sends, receives;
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

TEST_F(OneRank, StaysFailedWhenMemoryRunsOutInFailing) {
  Operation send;
  send.kind = Operation::Kind::kSend;
  communicator.run(send);  // so that the route needs no more memory
  std::optional<Error> fault(std::in_place, Error::kAuthentication, "a forgery");
  send.ready = [&] { return fault ? throw Error(*std::exchange(fault, std::nullopt)) : true; };
  refuseAllocations(true);
  communicator.start(send);
  refuseAllocations(false);
  communicator.wait(send);
  EXPECT_STREQ(send.error ? send.error->what() : "no error", "a forgery");
}

TEST(Channel, StaysFailedWhenMemoryRunsOutInFailing) {
  const auto link = Link::connected({});
  Buffer message(100, 1), arrived(100);
  Channel::Request* const receive = link->receiver->post(kHost, arrived.data(), arrived.size(), kTag);
  ASSERT_EQ(outcomeOf(*link->sender, message, kTag + 1), "no error");
  waitUntil([&] {
    bool threw = false;
    refuseAllocations(true);
    try {
      link->receiver->test(*receive);
    } catch (const std::bad_alloc&) {
      threw = true;
    }
    refuseAllocations(false);
    return threw;
  });
  EXPECT_THAT(errorOf([&] { waitUntil([&] { return link->receiver->test(*receive).has_value(); }); }),
              HasSubstr("memory ran out"));
  EXPECT_EQ(arrived, Buffer(100));
}

}  // namespace
}  // namespace hushring::testing
