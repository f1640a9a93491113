#include <set>

#include "harness/native/link.h"

namespace hushring::testing {
namespace {

using namespace std::chrono_literals;

std::vector<Buffer> seededMessages(uint64_t seed) {
  std::vector<Buffer> messages;
  for (const size_t size : {0, 1, 0, 0, 4048, 4064, 4065, 32767, 32768, 32769, 524288, 524289, 3 << 20}) {
    messages.push_back(randomBytes(size, seed + size));
  }
  std::mt19937_64 random(seed);
  while (messages.size() < 100) messages.push_back(randomBytes(random() % (size_t{1} << random() % 21), random()));
  std::shuffle(messages.begin(), messages.end(), random);
  return messages;
}

struct Shape {
  const char* name;
  Settings sending, receiving = sending;
};

class Channels : public ::testing::TestWithParam<Shape> {};
INSTANTIATE_TEST_SUITE_P(
    Shapes, Channels,
    ::testing::Values(
        Shape{"defaults", {}}, Shape{"aes256", {.cipher = Cipher::kAes256Gcm}},
        Shape{"chacha", {.cipher = Cipher::kChaCha20Poly1305}}, Shape{"threads", {.threads = 4}},
        Shape{"sockets", {.sockets = 8}}, Shape{"threads_and_sockets", {.threads = 3, .sockets = 3}},
        Shape{"constant_rekeying", {.rekeyBytes = kMinRekeyBytes, .threads = 3, .sockets = 2}, {.threads = 3}},
        Shape{"odd_rekeying", {.rekeyBytes = 300'001}},
        Shape{"small_sending_pool", {.poolBytes = 1 << 20, .threads = 2}, {}},
        Shape{"small_receiving_pool", {.sockets = 2}, {.poolBytes = 1 << 20, .threads = 2}}),
    [](const auto& test) { return test.param.name; });

struct Ciphertext final : MaskedMemory {
  explicit Ciphertext(Buffer contents) : bytes(std::move(contents)) {}
  bool holds(ConstBytes some) const override { return some.data() == bytes.data(); }

  Buffer bytes;
  const Region region{.masked = this};
};

TEST_P(Channels, CarryMaskedMessagesUnsealedBetweenSealedOnes) {
  const auto link = Link::connected({GetParam().sending, GetParam().receiving});
  const std::vector<Buffer> sealed = {randomBytes(70'000, 1)};
  for (const size_t size : {0, 1, 4065, 524289, 3 << 20}) {
    Ciphertext sent(randomBytes(size, size)), received{Buffer(size)};
    const Growth sealedBytes(Counter::kSealedBytesHost), wire(Counter::kWireBytesSent);
    Channel::Request* send = link->sender->post(sent.region, sent.bytes.data(), size, kTag);
    Channel::Request* receive = link->receiver->post(received.region, received.bytes.data(), size, kTag);
    waitUntil([&] {
      if (send && link->sender->test(*send)) send = nullptr;
      if (receive && link->receiver->test(*receive)) receive = nullptr;
      return !send && !receive;
    });
    EXPECT_TRUE(received.bytes == sent.bytes);
    EXPECT_EQ(sealedBytes(), 0);
    EXPECT_LE(wire(), size + (size / kSegmentBytes + 1) * kHeaderBytes);
    EXPECT_TRUE(link->transfer(sealed) == sealed);
  }
}

TEST(MaskedRecords, ComeOnlyFromMaskedMemoryAndGoOnlyIntoIt) {
  const auto link = Link::connected({});
  Ciphertext sent(randomBytes(100, 1));
  Buffer plain(100);
  EXPECT_THROW(link->sender->post(sent.region, plain.data(), plain.size(), kTag), Error);
  ASSERT_TRUE(link->sender->post(sent.region, sent.bytes.data(), sent.bytes.size(), kTag));
  EXPECT_NE(outcomeOf(*link->receiver, plain).find("a record of kind 6"), std::string::npos);
  EXPECT_EQ(plain, Buffer(100));
}

TEST_P(Channels, DeliverSeededMessagesExactly) {
  const std::vector<Buffer> messages = seededMessages(std::strlen(GetParam().name));
  uint64_t total = 0;
  for (const Buffer& message : messages) total += message.size();
  const Growth sealed(Counter::kSealedBytesHost), opened(Counter::kOpenedBytesHost), rekeys(Counter::kRekeys);
  const Growth wireOut(Counter::kWireBytesSent), wireIn(Counter::kWireBytesReceived);

  EXPECT_TRUE(Link::connected({GetParam().sending, GetParam().receiving})->transfer(messages) == messages);
  EXPECT_EQ(sealed(), total);
  EXPECT_EQ(opened(), total);
  EXPECT_EQ(wireOut(), wireIn());
  EXPECT_LT(wireOut(), total + total / 100);
  EXPECT_GE(rekeys(), 2 * (total / GetParam().sending.rekeyBytes));  // both ends count
  EXPECT_EQ(rekeys() == 0, total < GetParam().sending.rekeyBytes);
}

TEST(Channel, RunsOverIpv6) {
  if (errorOf([] { chooseInterfaces(systemInterfaces(), "=lo", "AF_INET6"); }) != "no error") {
    GTEST_SKIP() << "loopback has no IPv6 address here";
  }
  const std::vector<Buffer> messages = {randomBytes(100'000, 1)};
  EXPECT_TRUE(Link::connected({.ipv6 = true})->transfer(messages) == messages);
}

TEST(Channel, PutsNoBlockOnTheWireTwice) {
  Buffer wire;
  const std::vector<Buffer> zeros(6, Buffer(3 * kSegmentBytes));
  Link::connected({.sending = {.rekeyBytes = 5 * kSegmentBytes},
                   .meddler =
                       [&](Relay::Passing& passing) {
                         if (passing.socket == 1) wire.insert(wire.end(), passing.bytes.begin(), passing.bytes.end());
                       }})
      ->transfer(zeros);
  ASSERT_GT(wire.size(), 18 * kSegmentBytes);
  std::set<std::string_view> blocks;  // of zeros, the ciphertext is the keystream
  for (size_t i = kFirstRecord; i < wire.size(); i += 16) ASSERT_TRUE(blocks.insert(asText(wire).substr(i, 16)).second);
}

TEST(Channel, PushesBackAtItsLimitOfRequests) {
  const auto link = Link::connected({});
  Buffer buffer(8);
  std::vector<Channel::Request*> requests;
  while (auto* request = link->receiver->post(kHost, buffer.data(), 8, kTag)) requests.push_back(request);
  ASSERT_EQ(requests.size(), Channel::kMaxRequests);
  ASSERT_EQ(outcomeOf(*link->sender, buffer), "no error");
  waitUntil([&] { return link->receiver->test(*requests[0]).has_value(); });
  EXPECT_NE(link->receiver->post(kHost, buffer.data(), 8, kTag), nullptr);
  EXPECT_THAT(errorOf([&] { link->sender->post(kHost, buffer.data(), kMaxMessageBytes + 1, kTag); }),
              HasSubstr("over the limit"));
}

TEST(Channel, OutlastsALateReceiverAndALateSender) {
  const auto link = Link::connected({.sending = {.timeout = 1s}, .receiving = {.timeout = 1s}});
  Buffer message = randomBytes(24 << 20, 1), arrived(message.size());  // more than the sockets hold
  Channel::Request* send = link->sender->post(kHost, message.data(), message.size(), kTag);
  const auto idle = [](Channel& channel, Channel::Request& request) {
    for (int i = 0; i < 150; ++i, std::this_thread::sleep_for(10ms)) ASSERT_FALSE(channel.test(request));
  };
  idle(*link->sender, *send);
  Channel::Request* receive = link->receiver->post(kHost, arrived.data(), arrived.size(), kTag);
  idle(*link->receiver, *receive);
  waitUntil([&] {
    if (send && link->sender->test(*send)) send = nullptr;
    return link->receiver->test(*receive).has_value();
  });
  EXPECT_TRUE(arrived == message);
}

TEST(Channel, DeliversAfterTheSenderHasClosed) {
  const auto link = Link::connected({.sending = {.timeout = 1s}, .receiving = {.timeout = 1s}});
  Buffer message = randomBytes(300'000, 1), arrived(message.size());
  ASSERT_EQ(outcomeOf(*link->sender, message), "no error");
  link->sender.reset();
  std::this_thread::sleep_for(1200ms);
  EXPECT_EQ(outcomeOf(*link->receiver, arrived), "no error");
  EXPECT_TRUE(arrived == message);
  EXPECT_THAT(outcomeOf(*link->receiver, arrived), HasSubstr("the peer closed the connection"));
}

TEST(Channel, MovesWhileItsNeighboursSitOnThePool) {
  const Settings settings{.poolBytes = 4 << 20, .threads = 2};
  Link link({settings, settings});
  Buffer large(16 << 20);
  std::vector<std::unique_ptr<Channel>> stuck;
  for (int i = 0; i < 12; ++i) {
    link.connect();
    Channel::Request* send = link.sender->post(kHost, large.data(), large.size(), kTag);
    for (int pass = 0; pass < 200; ++pass) ASSERT_FALSE(link.sender->test(*send));
    stuck.push_back(std::move(link.sender));
    stuck.push_back(std::move(link.receiver));
    link.listener = link.receiving.listen(0, {});
    link.handle = link.listener->handle();
  }
  link.connect();
  const std::vector<Buffer> messages = {randomBytes(2 << 20, 1)};
  EXPECT_TRUE(link.transfer(messages) == messages);
}

}  // namespace
}  // namespace hushring::testing
