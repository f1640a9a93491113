// Channels over verbs, on the mock of libibverbs. tests/rdma has the real library and a real driver.
#include <dlfcn.h>

#include <deque>

#include "harness/native/link.h"
#include "harness/native/mock_verbs.h"
#include "net/transport/verbs/options.h"

namespace hushring::testing {
namespace {

using namespace std::chrono_literals;

constexpr size_t kRecord = 512 << 10;
const std::vector<Buffer> kMessages = {randomBytes(3 << 20, 1), {}, randomBytes(4097, 2), randomBytes(100, 3)};

// A machine whose sysfs shows the mock's devices.
class Verbs : public ::testing::Test {
 protected:
  Verbs() {
    for (const char* device : {"mock0", "mock1", "mock2"}) {
      const std::string port = concat("sys/class/infiniband/", device, "/ports/1/");
      machine_.write(port + "link_layer", "Ethernet");
      machine_.write(port + "rate", "400 Gb/sec (4X NDR)");
      for (int gid = 0; gid < 4; ++gid) {
        machine_.write(concat(port, "gid_attrs/types/", gid), gid % 2 ? "RoCE v2" : "IB/RoCE v1");
      }
    }
    set("MOCK_VERBS_SYSFS", machine_.path() + "/sys/class/infiniband");
    set("NCCL_CONF_FILE", "/dev/null");
    mock.configure("");
  }
  ~Verbs() override {
    mock.meddler = nullptr;
    for (const std::string& name : variables_) unsetenv(name.c_str());
    EXPECT_EQ(mock.queuePairs, 0);
  }

  void set(const char* name, const std::string& value) {
    setenv(variables_.emplace_back(name).c_str(), value.c_str(), 1);
  }

  Transport choose(TransportChoice choice, const char* ports = "", Settings settings = {}) {
    settings.transport = choice;
    settings.transportLibrary = MOCK_VERBS;
    facts.root = machine_.path();
    facts.hcaList = ports;
    return Transport::choose(settings, {{"eth0", {.ip = {127, 0, 0, 1}}}}, facts);
  }

  std::unique_ptr<Link> listening(const Link::Options& options, TransportChoice choice, const char* ports) {
    return std::make_unique<Link>(options, choose(choice, ports, options.sending),
                                  choose(choice, ports, options.receiving));
  }
  std::unique_ptr<Link> connected(const Link::Options& options = {}, TransportChoice choice = TransportChoice::kVerbs,
                                  const char* ports = "mock0") {
    auto link = listening(options, choice, ports);
    link->connect();
    return link;
  }
  static void connectAgain(Link& link) {
    link.listener = link.receiving.listen(0, {});
    link.handle = link.listener->handle();
    link.connect();
  }

  bool carriesOverVerbs(Link& link) const {
    const uint64_t before = mock.messages;
    EXPECT_TRUE(link.transfer(kMessages) == kMessages);
    return mock.messages > before;
  }

  MockVerbs& mock = *static_cast<MockVerbs*>(dlsym(dlopen(MOCK_VERBS, RTLD_NOW), "mockVerbs"));
  Transport::Machine facts;
  const Link::Options quick{.sending = {.timeout = 1s, .poolBytes = 8 << 20}};
  CapturedLog log;

 private:
  Folder machine_;
  std::deque<std::string> variables_;
};

struct Masked final : MaskedMemory {
  bool holds(ConstBytes) const override { return true; }
  const Region region{.masked = this};
};

// Sizes, capacities, kinds, pools, keys and the order of all calls are random, and each end often stands still.
TEST_F(Verbs, DeliversSeededMessagesHoweverTheEndsAreCutAndPaced) {
  const Masked masked;
  for (uint64_t seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const auto settings = [&] {
      return Settings{.rekeyBytes = random() % 4 ? kMaxRekeyBytes : kMinRekeyBytes + random() % kRecord,
                      .poolBytes = uint64_t{1} << (20 + random() % 6),
                      .threads = random() % 4 ? 1U : 2U};
    };
    const auto link = connected({settings(), settings()}, TransportChoice::kVerbs, seed % 3 ? "mock0" : "");
    const Growth wireOut(Counter::kWireBytesSent), wireIn(Counter::kWireBytesReceived);
    struct Message {
      Buffer sent, arrived;
      const Region* region;
    };
    std::vector<Message> messages(40);
    const Buffer source = randomBytes(2 << 20, seed);
    for (Message& each : messages) {
      const size_t size = random() % 5 ? random() % (size_t{1} << random() % 22) : kSegmentBytes * (random() % 34);
      each = {Buffer(source.end() - size, source.end()), Buffer(size + (random() % 2 ? 0 : random() % (2 * kRecord))),
              random() % 6 ? &kHost : &masked.region};
    }
    std::array<std::deque<Channel::Request*>, 2> pending;
    std::array<size_t, 2> done{};
    unsigned side = 0;
    waitUntil([&] {
      if (random() % 4 == 0) side ^= 1;
      Channel& channel = side ? static_cast<Channel&>(*link->receiver) : *link->sender;
      if (const size_t next = done[side] + pending[side].size(); next < messages.size() && random() % 2) {
        Buffer& buffer = side ? messages[next].arrived : messages[next].sent;
        auto* const request = channel.post(*messages[next].region, buffer.data(), buffer.size(), kTag);
        if (request) pending[side].push_back(request);
      } else if (const auto size = pending[side].empty() ? std::nullopt : channel.test(*pending[side][0])) {
        if (side) messages[done[side]].arrived.resize(*size);
        pending[side].pop_front();
        ++done[side];
      }
      return done[0] + done[1] == 2 * messages.size();
    });
    for (const Message& each : messages) ASSERT_TRUE(each.arrived == each.sent);
    EXPECT_EQ(wireOut(), wireIn());
  }
}

TEST_F(Verbs, APostedReceiveIsFilledWithNoCallOfItsOwnAndSeveralRecordsGoAtOnce) {
  const auto link = connected({.sending = {.poolBytes = 128 << 20}});
  std::vector<Buffer> arrived(4, Buffer(2 * kRecord));
  std::vector<Channel::Request*> receives;
  receives.reserve(arrived.size());
  for (Buffer& each : arrived) receives.push_back(link->receiver->post(kHost, each.data(), each.size(), kTag));
  Buffer message = randomBytes(2 * kRecord, 1);
  for (size_t i = 0; i < arrived.size(); ++i) ASSERT_EQ(outcomeOf(*link->sender, message), "no error");
  for (Channel::Request* each : receives) waitUntil([&] { return link->receiver->test(*each).has_value(); });
  EXPECT_TRUE(arrived == std::vector(4, message));
}

TEST_F(Verbs, EightShortMessagesNeedNoReceiveAndOutliveTheirSender) {
  const auto link = connected();
  Buffer message = randomBytes(4096, 1), arrived(kRecord);
  for (int i = 0; i < 8; ++i) ASSERT_EQ(outcomeOf(*link->sender, message), "no error");
  link->sender.reset();
  for (int i = 0; i < 8; ++i) ASSERT_EQ(outcomeOf(*link->receiver, arrived), "no error");
  EXPECT_TRUE(std::equal(message.begin(), message.end(), arrived.begin()));
  EXPECT_THAT(outcomeOf(*link->receiver, arrived), HasSubstr("the peer closed the connection"));
}

TEST_F(Verbs, ReceivesWithLateSendersHoldHalfOfThePoolAndStopNobody) {
  constexpr size_t kConnections = 200, kPool = 32 << 20;
  const auto link = listening({}, TransportChoice::kVerbs, "mock0");
  Buffer buffer(2 * kRecord);
  std::vector<std::unique_ptr<Channel>> late;
  uint64_t granted = 0;
  for (size_t i = 0; i < kConnections; ++i) {
    connectAgain(*link);
    const uint64_t before = mock.postedBytes;
    for (int receive = 0; receive < 8; ++receive) link->receiver->post(kHost, buffer.data(), buffer.size(), kTag);
    granted += mock.postedBytes - before;
    late.push_back(std::move(link->sender));
    late.push_back(std::move(link->receiver));
  }
  EXPECT_GT(granted, kPool / 4);
  EXPECT_LT(granted, kPool / 2);
  EXPECT_LT(mock.postedBytes - granted, kConnections * (52 << 10));
  connectAgain(*link);
  EXPECT_TRUE(carriesOverVerbs(*link));
}

TEST_F(Verbs, SlotsThatAShortMessageLeavesUnusedComeBack) {
  const auto link = connected();
  ASSERT_TRUE(carriesOverVerbs(*link));
  const uint64_t idle = mock.postedBytes;
  Buffer message(8), arrived(kRecord);
  Channel::Request* receive = link->receiver->post(kHost, arrived.data(), arrived.size(), kTag);
  EXPECT_GT(mock.postedBytes, idle + kRecord);
  ASSERT_EQ(outcomeOf(*link->sender, message), "no error");
  ASSERT_EQ(link->receiver->test(*receive), 8);
  EXPECT_LE(mock.postedBytes, idle);
}

TEST_F(Verbs, AnyChangeToACreditAHeadOrABodyFailsAndStoresNothingWrong) {
  const std::vector<std::function<void(Buffer&)>> changes = {
      [](Buffer& message) { message.pop_back(); }, [](Buffer& message) { message.push_back(0); },
      [](Buffer& message) { message.resize(3); },  [](Buffer& message) { message.back() ^= 0x80; },
      [](Buffer& message) { message[0] ^= 1; },    [](Buffer& message) { message.resize(kRecord + 4000); }};
  // A long message is a credit, a head and a body, and a short one a head.
  for (const auto& [bytes, victim] : {std::pair{70'000, 0}, {70'000, 1}, {70'000, 2}, {1000, 0}}) {
    for (const auto& change : changes) {
      const auto link = connected(quick);
      mock.meddler = [&, victim = victim, number = 0](Buffer& message) mutable {
        if (number++ == victim) change(message);
      };
      Buffer message(bytes, 7), arrived(bytes);
      EXPECT_THAT(errorOf([&] {
                    Channel::Request* receive = link->receiver->post(kHost, arrived.data(), arrived.size(), kTag);
                    Channel::Request* send = link->sender->post(kHost, message.data(), message.size(), kTag);
                    waitUntil([&] {
                      if (send && link->sender->test(*send)) send = nullptr;
                      return link->receiver->test(*receive).has_value();
                    });
                  }),
                  ::testing::ContainsRegex("failed authentication|local length error"));
      EXPECT_EQ(std::ranges::count(arrived, 0) + std::ranges::count(arrived, 7), bytes);
      mock.meddler = nullptr;
    }
  }
}

TEST_F(Verbs, ACreditThatIsAcknowledgedAndSwallowedIsFound) {
  const auto link = connected(quick);
  mock.meddler = [first = true](Buffer& message) mutable {
    message.resize(std::exchange(first, false) ? 0 : message.size());
  };
  Buffer message(70'000);
  link->sender->post(kHost, message.data(), message.size(), kTag);
  EXPECT_THAT(outcomeOf(*link->receiver, message), HasSubstr("did not arrive"));
}

TEST_F(Verbs, ABodyThatIsEmptiedIsNotTakenForAReturnedBuffer) {
  const auto link = connected(quick);
  mock.configure("keeps_empty");
  mock.meddler = [](Buffer& message) { message.resize(message.size() > 70'000 ? 0 : message.size()); };
  Buffer message(70'000), arrived(message.size());
  Channel::Request* const receive = link->receiver->post(kHost, arrived.data(), arrived.size(), kTag);
  EXPECT_EQ(outcomeOf(*link->sender, message), "no error");
  EXPECT_THAT(errorOf([&] { waitUntil([&] { return link->receiver->test(*receive).has_value(); }); }),
              HasSubstr("failed authentication"));
}

TEST_F(Verbs, ASendWhoseAcknowledgementIsLostEndsIfTheReceiverLeftWithIt) {
  for (const bool received : {true, false}) {
    mock.configure("");
    const auto link = connected(quick);
    mock.configure("no_acks");
    Buffer message(100);
    Channel::Request* const send = link->sender->post(kHost, message.data(), message.size(), kTag);
    if (received) outcomeOf(*link->receiver, message);
    link->receiver.reset();
    const std::string outcome = errorOf([&] { waitUntil([&] { return link->sender->test(*send).has_value(); }); });
    EXPECT_EQ(outcome == "no error", received) << outcome;
  }
}

TEST_F(Verbs, LostPacketsFailBothEnds) {
  for (const auto& [fault, words] : {std::pair{"dead=0", "no acknowledgement on the way from mock0:1 to"},
                                     {"dead=0 reports_loss", "retry counter exceeded, so packets are being lost"},
                                     {"dead=0 reports_loss down", "from mock0:1, which is down, to"}}) {
    mock.configure("");
    const auto link = connected(quick);
    mock.configure(fault);
    Buffer message(100);
    EXPECT_THAT(outcomeOf(*link->sender, message), HasSubstr(words));
    EXPECT_THAT(outcomeOf(*link->receiver, message), AllOf(HasSubstr("the peer reports"), HasSubstr(words)));
  }
}

TEST_F(Verbs, AutoTakesThemOnlyIfBothEndsHaveThem) {
  EXPECT_TRUE(carriesOverVerbs(*connected({}, TransportChoice::kAuto)));
  for (const bool atSender : {false, true}) {
    Transport one = choose(TransportChoice::kAuto);
    Transport other{.nics = {one.nics[0]}};
    if (!atSender) std::swap(one, other);
    Link link({}, std::move(one), std::move(other));
    link.connect();
    EXPECT_FALSE(carriesOverVerbs(link));
  }
}

TEST_F(Verbs, AFailedTrialIsTcpForAutoAndAnErrorAtBothEndsOtherwise) {
  for (const auto& [fault, words] : {std::pair{"dead=0", "a trial transfer over verbs from mock0:1 to"},
                                     {"dead=0 reports_loss", "a trial transfer over verbs"},
                                     {"no_path", "verbs cannot find a path to"},
                                     {"no_queue_pairs", "verbs cannot make a queue pair"}}) {
    mock.configure(fault);
    log.take();
    EXPECT_FALSE(carriesOverVerbs(*connected(quick, TransportChoice::kAuto)));
    EXPECT_THAT(log.take(), AllOf(HasSubstr("using TCP with"), HasSubstr(words)));

    const auto link = listening(quick, TransportChoice::kVerbs, "mock0");
    EXPECT_THAT(errorOf([&] { link->connect(); }), HasSubstr(words));
    EXPECT_THAT(errorOf([&] { waitUntil([&] { return link->listener->poll().has_value(); }); }), HasSubstr(words));
  }
}

TEST_F(Verbs, ADeadPathIsTriedOnce) {
  mock.configure("dead=0");
  const auto link = connected(quick, TransportChoice::kAuto);
  log.take();
  link->sender.reset();
  link->receiver.reset();
  connectAgain(*link);
  EXPECT_THAT(log.take(), HasSubstr("a recent trial transfer to it failed"));
  EXPECT_FALSE(carriesOverVerbs(*link));
}

TEST_F(Verbs, StripeOverTheRailsThatPassTheTrial) {
  mock.configure("devices=3 dead=1");
  const std::array before = {mock.sentFrom[0].load(), mock.sentFrom[1].load(), mock.sentFrom[2].load()};
  EXPECT_TRUE(carriesOverVerbs(*connected(quick, TransportChoice::kVerbs, "")));
  EXPECT_THAT(log.take(), HasSubstr("not striping over a rail that does not lead to"));
  EXPECT_GT(mock.sentFrom[0] - before[0], 1 << 20);
  EXPECT_EQ(mock.sentFrom[1] - before[1], 0);
  EXPECT_GT(mock.sentFrom[2] - before[2], 1 << 20);
}

TEST_F(Verbs, WhereRailsAreNotConnectedASendLeavesOnTheReceiversRail) {
  const JobKey key = JobKey::generate();
  for (const auto& [fabric, device] : {std::pair{"", 0}, {"rails_only", 1}}) {
    mock.configure(fabric);
    Network network(quick.sending, key, choose(TransportChoice::kVerbs), 1);
    for (int round = 0; round < 2; ++round) {
      log.take();
      const auto listener = network.listen(1, {});
      const auto connector = network.connect(0, listener->handle(), {});
      std::optional<Session> session;
      waitUntil([&] { return (session = connector->poll()).has_value(); });
      if (!session) FAIL() << "there is no connection";
      const uint64_t before = mock.sentFrom[device];
      Buffer message(100);
      EXPECT_EQ(outcomeOf(*network.sender(0, std::move(session).value(), network.hostWorkspace()), message),
                "no error");
      EXPECT_GT(mock.sentFrom[device], before);
      EXPECT_EQ(log.take().find("trying the NIC on the rail of") != std::string::npos, device == 1 && round == 0);
    }
  }
}

TEST_F(Verbs, AutoSaysWhyItTakesTcpAndAnExplicitChoiceWins) {
  const auto reason = [&](const char* ports = "") {
    log.take();
    EXPECT_EQ(choose(TransportChoice::kAuto, ports).accepted, kTcp);
    const std::string said = log.take();
    EXPECT_THAT(said, HasSubstr("using TCP although this machine has RDMA ports"));
    return said;
  };
  EXPECT_THAT(reason("mlx"), HasSubstr("NCCL_IB_HCA=\"mlx\" leaves none"));
  facts.lockableBytes = 300 << 20;
  EXPECT_THAT(reason(), HasSubstr("ulimit -l"));
  EXPECT_EQ(choose(TransportChoice::kAuto, "mock1").accepted, kVerbsOrTcp);
  facts = {.socketsWanted = true};
  EXPECT_THAT(reason(), HasSubstr("NCCL_IB_DISABLE=1 or NCCL_NET=Socket"));
  EXPECT_EQ(choose(TransportChoice::kVerbs).accepted, kVerbs);
  facts = {};
  for (const auto& [fault, words] : {std::pair{"down", "no RDMA port is active (mock0:1, mock1:1)"},
                                     {"devices=0", "finds no InfiniBand or RoCE device"},
                                     {"lockable=4096", "verbs cannot register"}}) {
    mock.configure(fault);
    EXPECT_THAT(reason(), HasSubstr(words));
    EXPECT_THAT(errorOf([&] { choose(TransportChoice::kVerbs); }),
                AllOf(HasSubstr("asks for verbs, but"), HasSubstr(words)));
  }
}

TEST_F(Verbs, FollowNcclsVariables) {
  const auto path = [&] {
    EXPECT_TRUE(carriesOverVerbs(*connected()));
    return std::vector<int>{mock.gidIndex,  mock.trafficClass, mock.serviceLevel,
                            mock.pkeyIndex, mock.ackTimeout,   mock.retries};
  };
  EXPECT_EQ(path(), (std::vector{3, 0, 0, 0, 21, 7}));
  set("NCCL_IB_ROCE_VERSION_NUM", "1");
  set("NCCL_IB_TC", "0x6a");
  set("NCCL_IB_SL", "5 # lossless");
  set("NCCL_IB_PKEY", "2");
  set("NCCL_IB_TIMEOUT", "18");
  set("NCCL_IB_RETRY_CNT", "13");
  EXPECT_EQ(path(), (std::vector{2, 106, 5, 2, 18, 7}));
  set("NCCL_IB_GID_INDEX", "1");
  EXPECT_EQ(path()[0], 1);
  set("NCCL_IB_GID_INDEX", "4");
  EXPECT_THAT(errorOf([&] { connected(); }), HasSubstr("mock0:1 has no address at NCCL_IB_GID_INDEX=4"));
  mock.configure("infiniband");
  EXPECT_EQ(path(), (std::vector{0, 0, 5, 2, 18, 7}));
  set("NCCL_IB_SL", "16");
  EXPECT_THAT(errorOf([&] { connected(); }), HasSubstr("NCCL_IB_SL is 16, but must be from 0 to 15"));
}

TEST_F(Verbs, ChooseAGidByFamilyRangeAndVersion) {
  const auto ipv4 = [](uint8_t subnet) {
    return verbs::Gid{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF, 10, subnet, 0, 7};
  };
  const verbs::Gid local{0xFE, 0x80, 0, 0, 0, 0, 0, 0, 1}, ipv6{0xFD, 0, 1};
  const std::vector<verbs::GidEntry> table = {{local, 1},   {local, 2}, {},          {ipv4(1), 1},
                                              {ipv4(1), 2}, {ipv6, 2},  {ipv4(9), 2}};
  const auto among = [&](size_t entries) {
    return verbs::chooseRoceGid({table.begin(), table.begin() + entries}, verbs::Options::fromEnvironment(60s));
  };
  EXPECT_EQ(std::tuple(among(0), among(3), among(4), among(7)), std::tuple(std::nullopt, 1, 3, 4));
  set("NCCL_IB_ADDR_RANGE", "10.8.0.0/15");
  EXPECT_EQ(among(7), 6);
  set("NCCL_IB_ADDR_FAMILY", "AF_INET6");
  EXPECT_EQ(among(7), 5);
}

}  // namespace
}  // namespace hushring::testing
