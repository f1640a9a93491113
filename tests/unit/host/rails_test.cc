// Rails, NUMA placement, and records over a fabric whose messages a test can see and change.
#include <linux/mempolicy.h>
#include <sys/syscall.h>

#include <deque>
#include <set>

#include "harness/native/link.h"

namespace hushring::testing {
namespace {

using namespace std::chrono_literals;

// What lies between the fake fabrics of two networks in one process.
struct Air {
  std::mutex mutex;
  std::deque<std::deque<Buffer>> queues;
  std::function<void(Buffer& message, size_t number)> meddler;
  size_t messages = 0, copiedBodies = 0;
  std::set<std::pair<size_t, size_t>> nicPairs;
};

class FakeSocket final : public FabricSocket {
 public:
  FakeSocket(Air& air, uint8_t nic, bool sending) : air_(air), nic_(nic), sending_(sending) {
    const std::lock_guard lock(air.mutex);
    queue_ = air.queues.size();
    air.queues.emplace_back();
  }

  Buffer address() const override { return {queue_, nic_}; }
  void meet(ConstBytes address) override {
    if (!sending_) return;
    queue_ = address[0];
    air_.nicPairs.emplace(nic_, address[1]);
  }
  void admit(Bytes memory) override { staging_ = memory; }
  Bytes allocate(size_t bytes) override { return owned_.emplace_back(bytes); }

  bool start(Part part, Bytes buffer) override {
    const std::lock_guard lock(air_.mutex);
    buffers_[part] = buffer;
    air_.copiedBodies += part == kBody && !liesIn(buffer, staging_);
    if (!sending_) return true;
    Buffer message(buffer.begin(), buffer.end());
    if (air_.meddler) air_.meddler(message, air_.messages);
    ++air_.messages;
    if (!message.empty()) air_.queues[queue_].push_back(message);
    return true;
  }

  std::optional<size_t> finish(Part part) override {
    const std::lock_guard lock(air_.mutex);
    if (sending_) return buffers_[part].size();
    std::deque<Buffer>& queue = air_.queues[queue_];
    if (queue.empty()) return std::nullopt;
    const size_t size = queue.front().size();
    std::copy_n(queue.front().begin(), std::min(size, buffers_[part].size()), buffers_[part].begin());
    queue.pop_front();
    return size;
  }

  bool stop() noexcept override { return true; }

 private:
  Air& air_;
  uint8_t nic_, queue_;
  bool sending_;
  Bytes staging_;
  std::array<Bytes, 2> buffers_;
  std::deque<Buffer> owned_;
};

struct FakeFabric final : Fabric {
  explicit FakeFabric(Air& between) : air(between) {}
  std::unique_ptr<FabricSocket> open(size_t nic, bool sending) override {
    return std::make_unique<FakeSocket>(air, nic, sending);
  }
  Air& air;
};

// NICs at 127.0.0.1, 127.0.0.2 and so on.
Transport nics(uint8_t count, Air* air = nullptr, Transports accepted = kUcx) {
  Transport transport{air ? accepted : kTcp, air ? std::make_unique<FakeFabric>(*air) : nullptr};
  for (uint8_t i = 1; i <= count; ++i) transport.nics.push_back({"lo", {.ip = {127, 0, 0, i}}, 0, 100'000, "a path"});
  return transport;
}

std::unique_ptr<Link> striped(Transport sending, Transport receiving, const Link::Options& options = {}) {
  auto link = std::make_unique<Link>(options, std::move(sending), std::move(receiving));
  link->connect();
  return link;
}

const std::vector<Buffer> kMessages = {randomBytes(3 << 20, 1), {}, randomBytes(4097, 2), randomBytes(100, 3)};

// How many of this process's sockets have 127.0.0.`host` as their own address.
int socketsAt(uint8_t host) {
  int found = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    sockaddr_in own{};
    socklen_t size = sizeof own;
    if (getsockname(std::stoi(entry.path().filename()), reinterpret_cast<sockaddr*>(&own), &size) != 0) continue;
    found += own.sin_family == AF_INET && ntohl(own.sin_addr.s_addr) == (127U << 24 | host);
  }
  return found;
}

TEST(Staging, IsPrivateOnlyWhereNoNicHasRemoteAccess) {
  Air air;
  const auto exposureOver = [](Transport transport) {
    return Network({.poolBytes = 1 << 20}, std::nullopt, std::move(transport), 1).hostWorkspace().host.exposure();
  };
  EXPECT_EQ(exposureOver(nics(1)), Exposure::kPrivate);
  EXPECT_EQ(exposureOver(nics(1, &air)), Exposure::kExposed);
  EXPECT_EQ(exposureOver(nics(1, &air, kInnerPlugin)), Exposure::kExposed);
  EXPECT_EQ(exposureOver(nics(1, &air, kVerbsOrTcp)), Exposure::kPrivate);
  ThreadPool threadPool(0);
  EXPECT_EQ(HostEngine({}, threadPool).exposure(), Exposure::kExposed);
}

TEST(Rails, OfTcpAreThoseThatBothEndsHave) {
  const auto link = striped(nics(3), nics(4));
  EXPECT_TRUE(link->transfer(kMessages) == kMessages);
  link->listener.reset();
  EXPECT_EQ(std::tuple(socketsAt(2), socketsAt(3), socketsAt(4)), std::tuple(1, 1, 0));
  EXPECT_DOUBLE_EQ(link->sending.link(0).rate, 3 * 12.5);
  EXPECT_TRUE(striped(nics(3), nics(1))->transfer(kMessages) == kMessages);
  EXPECT_TRUE(striped(nics(1), nics(3))->transfer(kMessages) == kMessages);
}

TEST(Rails, OneThatCannotListenIsNamedToThePeer) {
  Transport receiving = nics(2);
  const ListeningSocket taken(receiving.nics[1].address, {});
  receiving.nics[1].address = taken.address();
  EXPECT_THAT(errorOf([&] { striped(nics(2), std::move(receiving)); }),
              HasSubstr("the peer reports: cannot listen on 127.0.0.2"));
}

TEST(Rails, OfAFabricPairUpAndCopyNothing) {
  Air air;
  EXPECT_TRUE(striped(nics(4, &air), nics(3, &air))->transfer(kMessages) == kMessages);
  EXPECT_EQ(air.nicPairs, (std::set<std::pair<size_t, size_t>>{{0, 0}, {1, 1}, {2, 2}}));
  EXPECT_GT(air.messages, 2 * 6U);
  EXPECT_EQ(air.copiedBodies, 0U);
}

TEST(Rails, OfUcxCarryAMessage) {
  const Settings settings{.transport = TransportChoice::kUcx};
  const auto twoWorkers = [&] { return Transport::choose(settings, {2, nics(1).nics[0]}, {"/nowhere"}); };
  if (errorOf(twoWorkers).find("without UCX's headers") != std::string::npos) GTEST_SKIP() << "built without UCX";
  const auto link = striped(twoWorkers(), twoWorkers());
  EXPECT_THAT(link->sending.describeTransport(), HasSubstr("ucx (lo+lo; UCX 1."));
  EXPECT_TRUE(link->transfer(kMessages) == kMessages);
}

TEST(Fabric, AnyChangeToAMessageFailsTheReceive) {
  constexpr size_t kBytes = 1 << 20, kGap = kTagBytes + kSegmentBytes;
  std::vector<std::pair<size_t, std::function<void(Buffer&)>>> changes;
  for (const size_t part : {0, 1}) {
    changes.emplace_back(part, [](Buffer& message) { message.pop_back(); });
    changes.emplace_back(part, [](Buffer& message) { message.push_back(0); });
    changes.emplace_back(part, [](Buffer& message) { message.resize(3); });
    changes.emplace_back(part, [](Buffer& message) { message.resize(1 << 20); });
    changes.emplace_back(part, [](Buffer& message) { message.back() ^= 0x80; });
    for (const size_t at : {0, 1, 2, 3, 4}) changes.emplace_back(part, [=](Buffer& message) { message.at(at) ^= 1; });
  }
  for (const size_t at : {kGap - 1, kGap, kStagingSlotBytes - 1}) {
    changes.emplace_back(1, [=](Buffer& message) { message.at(at) ^= 1; });
  }
  for (const auto& [part, change] : changes) {
    Air air;
    air.meddler = [&, &part = part, &change = change](Buffer& message, size_t number) {
      if (number == part) change(message);
    };
    const auto link = striped(nics(1, &air), nics(1, &air));
    Buffer message = randomBytes(kBytes, 1), arrived(kBytes);
    ASSERT_EQ(outcomeOf(*link->sender, message), "no error");
    EXPECT_THAT(outcomeOf(*link->receiver, arrived), HasSubstr("failed authentication"));
  }
}

TEST(Fabric, ASwallowedMessageIsFoundThoughKeepAlivesPass) {
  Air air;
  air.meddler = [](Buffer& message, size_t number) { message.resize(number == 1 ? 0 : message.size()); };
  const auto link = striped(nics(1, &air), nics(1, &air), {.sending = {.timeout = 1s, .poolBytes = 4 << 20}});
  Buffer message(10'000);
  ASSERT_EQ(outcomeOf(*link->sender, message), "no error");
  EXPECT_THAT(outcomeOf(*link->receiver, message), HasSubstr("did not arrive"));
}

TEST(Numa, ANicsThreadsAndStagingStayOnItsNode) {
  cpu_set_t all, after;
  ASSERT_EQ(sched_getaffinity(0, sizeof all, &all), 0);
  if (CPU_COUNT(&all) < 2) GTEST_SKIP() << "needs two cores";
  int core = CPU_SETSIZE - 1;
  while (!CPU_ISSET(core, &all)) --core;

  Transport transport = nics(3);
  transport.nics[1].numa = transport.nics[2].numa = {0, concat(core, '-', core, ",2000-2100")};
  Network network({.poolBytes = 1 << 20, .threads = 2}, std::nullopt, std::move(transport), 2);
  EXPECT_EQ(&network.hostWorkspace(1), &network.hostWorkspace(2));
  ASSERT_EQ(sched_getaffinity(0, sizeof after, &after), 0);
  EXPECT_TRUE(CPU_EQUAL(&all, &after));

  struct Probe final : Task {
    void runPart(unsigned) noexcept override { sched_getaffinity(0, sizeof cores, &cores); }
    cpu_set_t cores{};
  };
  for (const size_t nic : {0, 1}) {
    Probe probe;
    network.hostWorkspace(nic).threadPool.submit(probe, 1);
    waitUntil([&] { return probe.finished(); });
    EXPECT_EQ(CPU_COUNT(&probe.cores), nic ? 1 : CPU_COUNT(&all));
    EXPECT_TRUE(CPU_ISSET(core, &probe.cores));
    int policy = -1;
    if (syscall(SYS_get_mempolicy, &policy, nullptr, 0, network.hostWorkspace(nic).pool.address(0), MPOL_F_ADDR) != 0) {
      GTEST_SKIP() << "no memory policies here: " << describeErrno();
    }
    EXPECT_EQ(policy, nic ? MPOL_PREFERRED : MPOL_DEFAULT);
  }
}

}  // namespace
}  // namespace hushring::testing
