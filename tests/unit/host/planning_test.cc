// What is decided before a byte moves: interfaces, staging slots, epochs and cuts.
#include <deque>

#include "harness/native/helpers.h"
#include "net/channel/chunk_sizer.h"
#include "net/channel/payload_keys.h"
#include "net/channel/staging_pool.h"
#include "net/transport/tcp/interfaces.h"

namespace hushring::testing {
namespace {

// In the kernel's order: IPv4 first, and an interface's link-local address after its others.
std::string chosen(std::string_view names, std::string_view family = "", std::string_view commId = "") {
  const Address subnet{.ip = {255, 255, 255}}, v6{true, {0xfd}}, linkLocal{true, {0xfe, 0x80}};
  const std::vector<Interface> all = {{.name = "lo", .address = {.ip = {127, 0, 0, 1}}, .netmask = {.ip = {255}}},
                                      {.name = "eth1", .address = {.ip = {10, 0, 0, 1}}, .netmask = subnet},
                                      {.name = "eth1", .address = {.ip = {10, 0, 1, 1}}, .netmask = subnet},
                                      {.name = "docker0", .address = {.ip = {10, 9, 0, 1}}, .netmask = subnet},
                                      {"lo", {true, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}}},
                                      {"eth1", v6},
                                      {"eth1", linkLocal},
                                      {"eth10", v6},
                                      {"veth0", linkLocal}};
  std::string text;
  for (const Interface& each : chooseInterfaces(all, names, family, commId))
    text += each.name + '=' + each.address.host() + ' ';
  return text;
}

TEST(Interfaces, FollowNcclsRules) {
  EXPECT_EQ(chosen(""), "eth1=10.0.0.1 eth10=fd00:: veth0=fe80:: ");
  EXPECT_EQ(chosen("d"), chosen(""));
  EXPECT_EQ(chosen("eth1"), "eth1=10.0.0.1 eth10=fd00:: ");
  EXPECT_EQ(chosen("=eth1,lo"), "lo=127.0.0.1 eth1=10.0.0.1 ");
  EXPECT_EQ(chosen("^eth,veth, docker"), "lo=127.0.0.1 docker0=10.9.0.1 ");
  EXPECT_EQ(chosen("^=eth1,lo,docker"), "docker0=10.9.0.1 eth10=fd00:: veth0=fe80:: ");
  EXPECT_EQ(chosen("=eth1", "AF_INET6"), "eth1=fd00:: ");
  EXPECT_EQ(chosen("eth", "AF_INET"), "eth1=10.0.0.1 ");
  EXPECT_EQ(chosen("eth", "af_inet"), chosen("eth"));
  EXPECT_EQ(chosen("lo,eth10", "AF_INET6"), "eth10=fd00:: ");
  EXPECT_EQ(chosen("lo", "AF_INET6"), "lo=::1 ");
  EXPECT_EQ(chosen("", "", "10.0.1.9:29400"), "eth1=10.0.1.1 ");
  EXPECT_EQ(chosen("", "", "10.5.0.9:29400"), chosen(""));
  EXPECT_EQ(chosen("lo", "", "10.0.1.9:29400"), "lo=127.0.0.1 ");
  EXPECT_THAT(errorOf([] { chosen("=eth"); }), AllOf(HasSubstr("NCCL_SOCKET_IFNAME=\"=eth\""), HasSubstr("eth10")));
}

TEST(StagingPool, StarvesNobodyAndLendsNoStagingSlotTwice) {
  std::vector<uint8_t> memory(400 * kStagingSlotBytes);
  StagingPool pool(memory);
  std::deque<StagingPool::Account> accounts;
  std::vector<std::deque<std::vector<StagingPool::StagingSlot>>> held(100);
  for (size_t i = 0; i < held.size(); ++i) accounts.emplace_back(pool);
  EXPECT_THAT(errorOf([&] { accounts.emplace_back(pool); }), HasSubstr("limit of 100 connections"));

  std::vector<bool> taken(400);
  std::mt19937 random(3);
  for (int step = 0; step < 20'000; ++step) {
    const size_t who = random() % held.size();
    if (random() % 3 == 0 && !held[who].empty()) {
      for (const auto stagingSlot : held[who].front()) taken[stagingSlot] = false;
      accounts[who].give(held[who].front());
      held[who].pop_front();
      continue;
    }
    std::vector<StagingPool::StagingSlot> stagingSlots(1 + random() % kMaxChunkSegments);
    stagingSlots.resize(accounts[who].take(stagingSlots, 1));
    ASSERT_TRUE(!stagingSlots.empty() || !held[who].empty());
    for (const auto stagingSlot : stagingSlots) {
      ASSERT_FALSE(taken.at(stagingSlot));
      ASSERT_LT(static_cast<size_t>(stagingSlot - stagingSlots[0]), stagingSlots.size())
          << "the cells are not adjacent";
      taken[stagingSlot] = true;
    }
    if (!stagingSlots.empty()) held[who].push_back(stagingSlots);
  }
}

TEST(PayloadKeys, KeepAnOldKeyOnlyWhileItIsInUse) {
  PayloadKeys keys(KeyRatchet(Secret(), "test", Cipher::kAes256Gcm));
  PayloadKeys::Epoch& first = keys.use(100);
  const std::string material = hex(first.key.material);
  EXPECT_TRUE(keys.fits(28, 128));
  EXPECT_FALSE(keys.fits(29, 128));
  ASSERT_TRUE(keys.advance());
  EXPECT_FALSE(keys.advance());
  EXPECT_EQ(hex(first.key.material), material);
  keys.release(first);
  EXPECT_EQ(hex(first.key.material), hex(Secret()));

  PayloadKeys::Epoch& second = keys.use(1);
  EXPECT_NE(hex(second.key.material), material);
  second.segments = (uint64_t{1} << 32) - 1;
  EXPECT_TRUE(keys.fits(kSegmentBytes, kMaxRekeyBytes));
  EXPECT_FALSE(keys.fits(kSegmentBytes + 1, kMaxRekeyBytes));
}

constexpr EngineCost kEngine{{{{2, 10, 5}, {2, 10, 5}, {2, 10, 5}}}};

TEST(ChunkSizer, PredictsByTheFormula) {
  // Four chunks of 131,072 bytes: sealing takes 2 + 8.738 us on two threads, and sending 26.214 or 2.621 us.
  EXPECT_NEAR(predictMicroseconds(kEngine, {7, 5}, 512 << 10, {4, 2}), 2 * 10.738 + 3 * 26.214 + 7 + 26.214, 0.01);
  EXPECT_NEAR(predictMicroseconds(kEngine, {7, 50}, 512 << 10, {4, 2}), 2 * 10.738 + 3 * 10.738 + 7 + 2.621, 0.01);
}

TEST(ChunkSizer, ChoosesNearTheModelsBestWithinItsThreads) {
  for (const double rate : {0.1, 1.25, 12.5, 50.0}) {
    for (const unsigned width : {1, 2, 8}) {
      const LinkCost link{10, rate};
      const ChunkSizer chunkSizer(ChunkSizer::Place::kDevice, kEngine, link, width);
      for (uint64_t bytes = 32 << 10; bytes <= 64 << 20; bytes *= 2) {
        const Cut cut = chunkSizer.choose(bytes, 1);
        ASSERT_TRUE(cut.ways >= 1 && cut.ways <= std::min(width, cut.segments));
        for (unsigned segments = 1; segments <= std::min<uint64_t>(16, bytes >> 15); segments *= 2) {
          ASSERT_LE(predictMicroseconds(kEngine, link, bytes, cut),
                    1.03 * predictMicroseconds(kEngine, link, bytes, {segments, std::min(width, segments)}));
        }
      }
    }
  }
}

TEST(ChunkSizer, SealsSmallMessagesInlineAndStopsSplittingUnderLoad) {
  const ChunkSizer chunkSizer(ChunkSizer::Place::kHost, kEngine, {10, 50}, 8);
  EXPECT_EQ(chunkSizer.choose(0, 1).ways, 0U);
  EXPECT_EQ(chunkSizer.choose(64 << 10, 8).ways, 0U);
  EXPECT_GT(chunkSizer.choose(4 << 20, 1).ways, 1U);
  EXPECT_EQ(chunkSizer.choose(4 << 20, 8), (Cut{kMaxChunkSegments, 1}));
  EXPECT_EQ(ChunkSizer(ChunkSizer::Place::kHost, kEngine, {10, 50}, 1).choose(4 << 20, 1).ways, 0U);
}

TEST(Profile, SurvivesARoundTripAndKeepsDefaults) {
  const Profile profile = Profile::parse(
      "\xEF\xBB\xBF{\"version\": 1,\r\n \"link\": {\"gb_per_s\": 12.5}, \"host\": {\"large\": {\"setup_us\": 9}}}",
      "it");
  EXPECT_EQ(profile.link.value_or(LinkCost()).rate, 12.5);
  EXPECT_EQ(profile.host.classes[2].setUp, 9);
  EXPECT_EQ(profile.host.classes[2].firstRate, Profile().host.classes[2].firstRate);
  EXPECT_EQ(Profile::parse(profile.json(), "it").json(), profile.json());
}

TEST(Profile, ErrorsNameTheEntry) {
  const std::pair<std::string, std::string> cases[] = {
      {"", "not JSON"},
      {"[1]", "not a JSON object"},
      {std::string(100'000, '[') + std::string(100'000, ']'), "nested too deeply"},
      {"{\"version\": \"\x7F\xC2\x9B\"}", "has version \"???\""},
      {"{\"version\": 1, \"socket_gb_per_s\": \"\xC2\x9B\"}", "/socket_gb_per_s is \"??\""},
      {"{}", "no \"version\""},
      {R"({"version": 2})", "has version 2, and this release reads 1"},
      {R"({"version": 1, "link": {"latency_us": 3}})", "/link needs gb_per_s"},
      {R"({"version": 1, "link": {"gb_per_s": 0}})", "/link/gb_per_s is 0"},
      {R"({"version": 1, "host": {"small": {"setup_us": "3"}}})", "/host/small/setup_us is \"3\""},
  };
  for (const auto& [text, cause] : cases) {
    const std::string_view json = text;
    EXPECT_THAT(errorOf([&] { Profile::parse(json, "it"); }), HasSubstr(cause));
  }
  CapturedLog log;
  Profile::parse(R"({"version": 1, "hots": 3})", "it");
  EXPECT_THAT(log.take(), HasSubstr("/hots"));
}

// Rank 0 sends one to the other parties. A copy of the name for each item would take 50 GB.
TEST(Profile, CostsLittleWhateverItHolds) {
  std::string json = concat(R"({"version": 1, ")", std::string(500'000, 'x'), R"(": [0)");
  for (int i = 0; i < 100'000; ++i) json += ",{}";
  CapturedLog log;
  EXPECT_EQ(Profile::parse(json + "]}", "it").json(), Profile().json());
  EXPECT_LT(log.take().size(), 10'000);
}

}  // namespace
}  // namespace hushring::testing
