#include "coll/group/group.h"

#include "harness/native/link.h"

namespace hushring::testing {
namespace {

// As when a rank still dials its parent in the tree, which has reached it and then found another rank lost.
TEST(Group, PassesOnAReportFromAConnectionThatItHasNotYetUsed) {
  const JobKey key = JobKey::generate();
  Network network = loopbackNetwork({.poolBytes = 8 << 20}, key);
  const auto identity = [&](uint32_t rank) { return Identity{.rank = rank, .ranks = 2, .key = key}; };
  LocalMember seats[] = {{network, 0, identity(0), "a", {}}, {network, 0, identity(1), "b", {}}};
  const MemberTable table = {seats[0].row.encode(), seats[1].row.encode()};
  Group parent(identity(0), std::move(seats[0]), table, network.hostWorkspace(), nullptr);
  Group child(identity(1), std::move(seats[1]), table, network.hostWorkspace(), nullptr);

  const Growth connections(Counter::kConnections);
  waitUntil([&] { return parent.to({1, kTreeLane}).post({}); });
  waitUntil([&] { return connections() == 2; });
  parent.fail({Error::kRemote, "rank 7 died"});
  EXPECT_STREQ(child.fail({Error::kRemote, "rank 0 does not answer"}).what(), "rank 7 died (found by rank 0)");
}

}  // namespace
}  // namespace hushring::testing
