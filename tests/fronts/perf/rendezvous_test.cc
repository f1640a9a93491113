#include <gmock/gmock.h>

#include <future>

#include "base/error.h"
#include "tune/plain_bootstrap.h"

namespace hushring::tuning {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Timeout kLong{30'000}, kShort{50};

class Meeting : public testing::Test {
 protected:
  std::unique_ptr<Socket> knock(std::string_view purpose, uint64_t size, uint64_t rank) {
    std::unique_ptr<Socket> socket = connectWithin(root_, kLong);
    PlainAcceptor::sendGreeting(*socket, asBytes(purpose), size << 32 | rank, kLong);
    return socket;
  }
  PlainBootstrap host(unsigned size, Timeout timeout) { return {"test", size, std::move(listening_), timeout}; }

  ListeningSocket listening_{{.ip = {127, 0, 0, 1}}, {}};
  const Address root_ = listening_.address();
};

TEST_F(Meeting, GathersInRankOrderDespiteStrangers) {
  const auto foreign = knock("else", 3, 1), stalled = connectWithin(root_, kLong);
  writeFully(*stalled, asBytes("te"), kLong);
  knock("", 0, 0);
  const auto join = [&](unsigned rank) { return PlainBootstrap("test", 3, rank, root_, kLong).allGather(10 * rank); };
  auto second = std::async(std::launch::async, join, 2), first = std::async(std::launch::async, join, 1);
  EXPECT_THAT(host(3, kLong).allGather(7U), ElementsAre(7, 10, 20));
  EXPECT_THAT(first.get(), ElementsAre(7, 10, 20));
  EXPECT_THAT(second.get(), ElementsAre(7, 10, 20));
}

TEST_F(Meeting, SaysHowManyCame) {
  EXPECT_THAT([&] { host(3, kShort); }, ThrowsMessage<Error>(HasSubstr("only 1 of 3 ranks")));
}

TEST_F(Meeting, RefusesARankThatComesTwice) {
  const auto first = knock("test", 3, 1), again = knock("test", 3, 1);
  EXPECT_THAT([&] { host(3, kLong); }, ThrowsMessage<Error>(HasSubstr("rank 1 of 3, which is not a free place")));
}

TEST_F(Meeting, NoticesARankThatLeaves) {
  auto guest = knock("test", 2, 1);
  PlainBootstrap ranks = host(2, kLong);
  guest.reset();
  EXPECT_THAT([&] { ranks.barrier(); }, ThrowsMessage<Error>(HasSubstr("lost the peer")));
}

}  // namespace
}  // namespace hushring::tuning
