// Giving up another plugin's stream closes it. The peer must have been told why by then, or it reports only the close.
#include "harness/native/link.h"

namespace hushring::testing {
namespace {

class ChannelEnding : public ::testing::Test {
 protected:
  struct Watched final : Stream {
    explicit Watched(ChannelEnding& owner) : test(owner) {}

    size_t read(std::span<const iovec>) override { return breaks(); }
    size_t write(std::span<const iovec>) override { return breaks(); }
    bool readable() override { return true; }
    bool writable() override { return true; }
    bool setUp() override { return breaks() == 0; }
    // NOLINTNEXTLINE(bugprone-exception-escape): it would fail the test
    bool abandon() noexcept override {
      Control& peer = test.link.sender->control();
      const auto told = [&] { return peer.failed() || peer.peerLeft(); };
      for (int naps = 0; naps < 5000 && !told(); ++naps) usleep(1000);
      if (!test.toldFirst) test.toldFirst = told();
      return true;
    }
    size_t breaks() const { return test.broken ? throw Error(Error::kAuthentication, "a forgery") : 0; }

    ChannelEnding& test;
  };

  ChannelEnding() {
    link.connect([&](Session& session) { session.sockets[0].stream = std::make_unique<Watched>(*this); });
  }
  void TearDown() override { EXPECT_EQ(toldFirst, true); }

  bool broken = false;
  std::optional<bool> toldFirst;
  Buffer buffer = Buffer(1);
  Link link{Link::Options()};
};

TEST_F(ChannelEnding, InATransfer) {
  broken = true;
  EXPECT_THAT(outcomeOf(*link.receiver, buffer), HasSubstr("a forgery"));
}

TEST_F(ChannelEnding, InSettingUp) {
  broken = true;
  EXPECT_THAT(errorOf([&] { link.receiver->setUp(); }), HasSubstr("a forgery"));
}

TEST_F(ChannelEnding, ByAWithdrawal) {
  link.receiver->post(kHost, buffer.data(), buffer.size(), kTag);
  link.receiver->withdraw(kHost);
}

TEST_F(ChannelEnding, ByAnAbort) { link.receiver->abort({Error::kUsage, "enough"}); }

TEST_F(ChannelEnding, ByAClose) { link.receiver.reset(); }

}  // namespace
}  // namespace hushring::testing
