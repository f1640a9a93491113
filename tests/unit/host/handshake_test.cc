#include "harness/native/link.h"
#include "net/connection/search.h"

namespace hushring::testing {
namespace {

using namespace std::chrono_literals;

const Settings kImpatient{.timeout = 500ms};

template <class Side>
std::string outcomeOfPolling(Side& side) {
  return errorOf([&] { waitUntil([&] { return side.poll().has_value(); }); });
}

std::unique_ptr<Socket> say(const Address& address, ConstBytes bytes) {
  auto socket = Socket::connect(address);
  waitUntil([&] { return socket->connectStatus() == 0; });
  socket->write(bytes);
  return socket;
}

TEST(Handshake, TwoKeysAreNamedByTheirFingerprints) {
  Link link({kImpatient, kImpatient});
  const JobKey other = JobKey::generate();
  Network stranger = loopbackNetwork({}, other);
  EXPECT_THAT(
      outcomeOfPolling(*stranger.connect(0, link.handle, {})),
      AllOf(HasSubstr("keys differ"), HasSubstr(hex(other.fingerprint())), HasSubstr(hex(link.key.fingerprint()))));
  EXPECT_THAT(outcomeOfPolling(*link.listener), HasSubstr("keys differ"));
}

TEST(Handshake, AForgedFingerprintOrAnotherCommunicatorIsRefusedAndTheRealPeerIsNot) {
  Link link({});
  Network stranger = loopbackNetwork({}, JobKey::generate());
  Handle forged = link.handle;
  forged.key = stranger.key().fingerprint();
  EXPECT_THAT(outcomeOfPolling(*stranger.connect(0, forged, {})), HasSubstr("refused the handshake"));
  EXPECT_THAT(outcomeOfPolling(*link.sending.connect(0, link.handle, {.communicator = 1})),
              HasSubstr("refused the handshake"));
  link.connect();
  EXPECT_THAT(outcomeOfPolling(*link.sending.connect(0, link.handle, {})), HasSubstr("has been used"));
}

TEST(Handshake, TwoCiphersAreNamedAtBothEnds) {
  Link link({{.cipher = Cipher::kAes256Gcm}, {}});
  EXPECT_THAT(outcomeOfPolling(*link.sending.connect(0, link.handle, {})),
              HasSubstr("aes256-gcm here and aes128-gcm on"));
  EXPECT_THAT(outcomeOfPolling(*link.listener), HasSubstr("aes128-gcm here and aes256-gcm on"));
}

TEST(Handshake, TwoJobsAreNamedAtBothEnds) {
  Link link({{.job = "first"}, {.timeout = 500ms, .job = "second"}});
  EXPECT_THAT(outcomeOfPolling(*link.sending.connect(0, link.handle, {})),
              AllOf(HasSubstr(R"("first" here and "second" on)"), HasSubstr("HUSHRING_JOB")));
  EXPECT_THAT(outcomeOfPolling(*link.listener),
              AllOf(HasSubstr(R"("second" here and "first" on)"), HasSubstr("HUSHRING_JOB")));
}

TEST(Handshake, AnotherJobDoesNotUseUpAListener) {
  const std::string stem(kMaxJobNameBytes - 1, 'x');
  Link link({{.job = stem + '1'}, {.job = stem + '1'}});
  Network other = loopbackNetwork({.job = stem + '2'}, link.key);
  EXPECT_THAT(outcomeOfPolling(*other.connect(0, link.handle, {})), HasSubstr("HUSHRING_JOB"));
  link.connect();
}

TEST(Handshake, AnEndWithoutAJobsNameMeetsAnyJob) {
  Link({{.job = "named"}, {}}).connect();
  Link({{}, {.job = "named"}}).connect();
}

TEST(Handshake, AProbeNamesAnotherVersionOrAHangUp) {
  const Link link({});
  for (const auto& [answer, words] : {std::pair(Buffer{4, 0, 9}, "protocol version 9 and this release speaks 2"),
                                      std::pair(Buffer(), "protocol version 1 where this release speaks 2")}) {
    ListeningSocket port(link.handle.address, {});
    Search search(link.handle.listener, 60s);
    search.add(port.address());
    std::unique_ptr<Socket> probe;
    waitUntil([&] {
      EXPECT_FALSE(search.poll());
      if (!probe) probe = port.accept();
      return probe && probe->readable();
    });
    if (!answer.empty()) probe->write(ConstBytes(answer));
    probe->endWriting();
    waitUntil([&] { return search.poll() || search.exhausted(); });
    EXPECT_THAT(search.obstacles(), HasSubstr(words));
  }
}

TEST(Handshake, EveryChangedBitOfAHandleIsRefused) {
  const Link link({});
  const Handle::Encoded good = link.handle.encode();
  EXPECT_EQ(Handle::decode(good).encode(), good);
  for (size_t bit = 0; bit < 8 * good.size(); ++bit) {
    Handle::Encoded bad = good;
    bad[bit / 8] ^= 1 << bit % 8;
    EXPECT_THAT(errorOf([&] { Handle::decode(bad); }), HasSubstr(bit < 64   ? "not Hushring's"
                                                                 : bit < 80 ? "protocol version"
                                                                            : "garbled"));
  }
}

TEST(Handshake, AnAbsentOrMutePeerIsAnError) {
  Link link({kImpatient, kImpatient});
  const ListeningSocket mute(link.handle.address, {});
  link.listener.reset();
  EXPECT_THAT(outcomeOfPolling(*link.sending.connect(0, link.handle, {})), HasSubstr("refused"));
  link.handle.address = mute.address();
  EXPECT_THAT(outcomeOfPolling(*link.sending.connect(0, link.handle, {})),
              AllOf(HasSubstr(mute.address().text()), HasSubstr("unreachable for 0.5 s")));
}

TEST(Handshake, ALatePeerIsOnlyAWarning) {
  CapturedLog log;
  Link link({{}, {.timeout = 1s}});
  waitUntil([&] {
    EXPECT_FALSE(link.listener->poll());
    std::this_thread::sleep_for(10ms);
    return log.take().find("still waiting") != std::string::npos;
  });
  link.connect();
}

TEST(Handshake, StrangersAndReplaysNeitherStallNorUseUpAListener) {
  std::vector<std::unique_ptr<Socket>> strangers;
  std::optional<Link> link;
  // The real peer's first message is replayed ahead of it, several times.
  link.emplace(Link::Options{.meddler = [&](Relay::Passing& passing) {
    if (passing.socket != 0 || !passing.toListener || passing.offset != 0) return;
    for (int i = 0; i < 3; ++i) {
      const auto& replay = strangers.emplace_back(say(link->listener->handle().address, passing.bytes));
      waitUntil([&] { return replay->readable(); });
    }
    EXPECT_FALSE(link->listener->poll());
  }});
  const Address address = link->listener->handle().address;
  const Growth dismissed(Counter::kStrangers);
  Buffer join(kFirstRecord);
  Preamble{link->handle.listener, 200}.encode(join);
  for (int i = 0; i < 80; ++i) {
    for (const ConstBytes bytes :
         {asBytes(""), asBytes("hush"), asBytes("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"), ConstBytes(join)}) {
      strangers.push_back(say(address, bytes));
    }
  }
  waitUntil([&] { return dismissed() >= 2 * 80 + 8; });
  link->connect();
  const std::vector<Buffer> messages = {randomBytes(1000, 1)};
  EXPECT_EQ(link->transfer(messages), messages);
}

TEST(Handshake, ListenersShareAPortFromTheRange) {
  const JobKey key = JobKey::generate();
  const uint16_t port = loopbackNetwork({}, key).listen(0, {})->handle().address.port;
  Network network = loopbackNetwork({.ports = {port, port}}, key),
          other = loopbackNetwork({.ports = {port, port}}, key);
  const auto first = network.listen(0, {}), second = network.listen(0, {});
  EXPECT_EQ(first->handle().address.port, port);
  EXPECT_EQ(second->handle().address.port, port);
  EXPECT_THAT(errorOf([&] { other.listen(0, {}); }), HasSubstr("HUSHRING_PORTS"));
}

}  // namespace
}  // namespace hushring::testing
