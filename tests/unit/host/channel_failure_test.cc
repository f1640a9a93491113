#include "harness/native/link.h"

namespace hushring::testing {
namespace {

using namespace std::chrono_literals;

const Settings kImpatient{.timeout = 1s, .poolBytes = 32 << 20};

// Keeps sending until the channel fails.
std::string failureOf(Sender& sender) {
  Buffer byte(1);
  std::string outcome;
  waitUntil([&] {
    std::this_thread::sleep_for(1ms);
    return (outcome = outcomeOf(sender, byte)) != "no error";
  });
  return outcome;
}

TEST(ChannelFailure, AFlippedBitFailsBothEndsAndPublishesNothingUnverified) {
  constexpr size_t kBytes = 2 * kSegmentBytes + 100, kWireBytes = kHeaderBytes + 3 * kTagBytes + kBytes;
  std::mt19937 random(5);
  for (const size_t position : {size_t{0}, kHeaderBytes - 1, kHeaderBytes, kHeaderBytes + kTagBytes, kWireBytes / 3,
                                kWireBytes * 2 / 3, kWireBytes - 1}) {
    SCOPED_TRACE(position);
    const Growth failures(Counter::kAuthFailures);
    const unsigned bit = random() % 8;
    const auto link = Link::connected({.receiving = {.threads = 1 + bit % 3}, .meddler = [&](Relay::Passing& passing) {
                                         if (passing.socket == 1 && passing.covers(kFirstRecord + position)) {
                                           passing.bytes[kFirstRecord + position - passing.offset] ^= 1 << bit;
                                         }
                                       }});
    Buffer message = randomBytes(kBytes, 1), arrived(kBytes);
    ASSERT_EQ(outcomeOf(*link->sender, message), "no error");
    const std::string outcome = outcomeOf(*link->receiver, arrived);
    EXPECT_THAT(outcome, AllOf(HasSubstr("failed authentication"), HasSubstr("(127.0.0.1)")));
    EXPECT_EQ(outcomeOf(*link->receiver, arrived), outcome);
    EXPECT_THAT(failureOf(*link->sender), AllOf(HasSubstr("the peer reports"), HasSubstr("failed authentication")));
    EXPECT_EQ(failures(), 1U);

    int untouched = 0;
    for (size_t at = 0; at < kBytes; at += kSegmentBytes) {
      const size_t bytes = std::min(kSegmentBytes, kBytes - at);
      if (std::memcmp(&arrived[at], &message[at], bytes) == 0) continue;
      EXPECT_EQ(std::memcmp(&arrived[at], Buffer(bytes).data(), bytes), 0);
      ++untouched;
    }
    EXPECT_GE(untouched, 1);
  }
}

TEST(ChannelFailure, ARepeatedRecordIsRefused) {
  const auto link = Link::connected({.meddler = [](Relay::Passing& passing) {
    const Buffer record = passing.bytes;
    if (passing.socket == 1 && passing.offset == kFirstRecord) {
      passing.bytes.insert(passing.bytes.end(), record.begin(), record.end());
    }
  }});
  Buffer message(10);
  ASSERT_EQ(outcomeOf(*link->sender, message), "no error");
  EXPECT_EQ(outcomeOf(*link->receiver, message), "no error");
  EXPECT_THAT(outcomeOf(*link->receiver, message), HasSubstr("failed authentication"));
}

TEST(ChannelFailure, ACutOrSwallowedTailIsFoundThoughKeepAlivesPass) {
  for (const bool hangUp : {true, false}) {
    const auto link = Link::connected({kImpatient, kImpatient, [=](Relay::Passing& passing) {
                                         if (passing.socket != 1 || passing.offset < kFirstRecord) return;
                                         passing.bytes.pop_back();
                                         passing.hangUp = hangUp;
                                       }});
    Buffer message(100, 1), arrived(100);
    ASSERT_EQ(outcomeOf(*link->sender, message), "no error");
    EXPECT_THAT(outcomeOf(*link->receiver, arrived), HasSubstr(hangUp ? "the stream ended" : "did not arrive"));
    EXPECT_EQ(arrived, Buffer(100));
  }
}

TEST(ChannelFailure, ASilentPeerIsFoundAtBothEnds) {
  std::atomic<bool> partitioned = false;
  const auto link = Link::connected({kImpatient, kImpatient, [&](Relay::Passing& passing) {
                                       if (partitioned) passing.bytes.clear();
                                     }});
  partitioned = true;
  Buffer buffer(1);
  EXPECT_THAT(outcomeOf(*link->receiver, buffer), HasSubstr("no keep-alive for 1 s"));
  EXPECT_THAT(failureOf(*link->sender), HasSubstr("no keep-alive for 1 s"));
}

TEST(ChannelFailure, AnEndWithoutACleanCloseIsAnError) {
  const auto link = Link::connected({.meddler = [](Relay::Passing&) {}});
  link->relay.reset();
  Buffer buffer(1);
  EXPECT_THAT(outcomeOf(*link->receiver, buffer), HasSubstr("without a clean close"));
  EXPECT_THAT(failureOf(*link->sender), HasSubstr("without a clean close"));
}

TEST(ChannelFailure, AMessageMustFitItsReceiveAndCarryItsTag) {
  Buffer message(101, 1), small(100);
  auto link = Link::connected({});
  ASSERT_EQ(outcomeOf(*link->sender, message), "no error");
  EXPECT_THAT(outcomeOf(*link->receiver, small), HasSubstr("101 bytes is larger than its receive of 100"));
  EXPECT_THAT(failureOf(*link->sender), HasSubstr("larger than its receive"));

  link = Link::connected({});
  message.resize(100);
  ASSERT_EQ(outcomeOf(*link->sender, message, 3), "no error");
  EXPECT_THAT(outcomeOf(*link->receiver, small, 4), HasSubstr("tag 3 and its receive 4"));
  EXPECT_EQ(small, Buffer(100));
}

// Under ASan, a helper that went on with the freed buffer would show.
TEST(ChannelFailure, WithdrawingStopsWorkOnARegionAndSparesTheOthers) {
  const auto link = Link::connected({.sending = {.threads = 3}});
  const Region used, unused;
  auto message = std::make_unique<Buffer>(32 << 20);
  Channel::Request* send = link->sender->post(used, message->data(), message->size(), kTag);
  link->sender->withdraw(unused);
  EXPECT_FALSE(link->sender->test(*send));
  link->sender->withdraw(used);
  message.reset();
  EXPECT_THAT(errorOf([&] { link->sender->test(*send); }), HasSubstr("abandoned"));
  Buffer arrived(32 << 20);
  EXPECT_THAT(outcomeOf(*link->receiver, arrived), HasSubstr("abandoned"));
}

}  // namespace
}  // namespace hushring::testing
