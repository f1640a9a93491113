// Conduits over the strict plugin.
#include "net/transport/inner/inner_fabric.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <thread>

#include "base/pages.h"

namespace hushring::testing {
namespace {

class InnerFabricSockets : public ::testing::Test {
 protected:
  template <class Attempt>
  static bool eventually(Attempt attempt) {
    for (int tries = 0; tries < 100'000; ++tries, std::this_thread::yield()) {
      if (attempt()) return true;
    }
    return false;
  }

  void SetUp() override {
    sender->meet(receiver->address());
    for (FabricSocket* each : {sender.get(), receiver.get()}) each->admit(bytesOf(pool));
    ASSERT_TRUE(eventually([&] {
      const bool connected = sender->setUp();
      return receiver->setUp() && connected;
    }));
    ASSERT_TRUE(eventually([&] { return receiver->start(FabricSocket::kBody, bytesOf(pool).first(100)); }));
  }

  const Pages pool = mapPages(200, "a test");
  const std::unique_ptr<Fabric> fabric = inner::openFabric(STRICT_PLUGIN).fabric;
  const std::unique_ptr<FabricSocket> sender = fabric->open(0, true), receiver = fabric->open(0, false);
};

TEST_F(InnerFabricSockets, AreNeverQuietAfterABodyWasAbandoned) {
  EXPECT_FALSE(receiver->stop());
  EXPECT_FALSE(receiver->stop());
}

TEST_F(InnerFabricSockets, AreQuietOnceTheBodyHasCome) {
  ASSERT_TRUE(eventually([&] { return sender->start(FabricSocket::kBody, bytesOf(pool).subspan(100, 100)); }));
  ASSERT_TRUE(eventually([&] { return sender->finish(FabricSocket::kBody).has_value(); }));
  ASSERT_TRUE(eventually([&] { return receiver->finish(FabricSocket::kBody).has_value(); }));
  EXPECT_TRUE(receiver->stop());
  EXPECT_TRUE(sender->stop());
}

TEST(Pages, AreWhole) {
  const size_t page = getpagesize();
  for (const auto& [bytes, expected] : {std::pair{size_t{1}, page}, {page, page}, {page + 1, 2 * page}}) {
    const Pages pages = mapPages(bytes, "a test");
    EXPECT_EQ(reinterpret_cast<uintptr_t>(pages.get()) % page, 0U);
    EXPECT_EQ(bytesOf(pages).size(), expected);
  }
}

}  // namespace
}  // namespace hushring::testing
