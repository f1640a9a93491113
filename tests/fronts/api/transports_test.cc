#include "fronts/api/cases.h"
#include "fronts/api/job.h"

namespace hushring::test {
namespace {

class Fabrics : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "ucx" && !BUILT_WITH_UCX) GTEST_SKIP() << "the build found no headers of UCX";
    if (GetParam() == "verbs" && !BUILT_WITH_VERBS) GTEST_SKIP() << "the build found no headers of libibverbs";
  }

  // The strict plugin, the mock of libibverbs and tests/rdma's machine have two devices, so connections stripe.
  static Job& over(Job& job) {
    if (GetParam() == "verbs")
      return job.set("HUSHRING_TRANSPORT", std::getenv("TEST_RDMA_DEVICES") ? "verbs" : "verbs:" MOCK_VERBS);
    const char* const library = std::getenv("TEST_UCX_LIBRARY");
    const std::string ucx = library ? std::string("ucx:") + library : "ucx";
    return job.set("HUSHRING_API_TRANSPORT", GetParam() == "ucx" ? ucx : "plugin:" STRICT_PLUGIN)
        .set("UCX_NET_DEVICES", "lo")
        .set("UCX_TLS", "tcp");
  }
};

INSTANTIATE_TEST_SUITE_P(Over, Fabrics, testing::Values("verbs", "ucx", "plugin"),
                         [](const auto& each) { return each.param; });

TEST_P(Fabrics, RandomCollectivesAreExact) {
  Job job("aabc");
  over(job).inProcesses([](Comm& comm) {
    std::mt19937_64 random(7);
    for (int i = 0; i < 30; ++i) {
      comm.setAlgorithm(kAlgorithms[i % std::size(kAlgorithms)]);
      EXPECT_EQ(run(comm, randomCase(random, comm, 300'000)), "");
    }
  });
}

TEST_P(Fabrics, CarryMaskedLanes) {
  Job job("abc");
  over(job).set("HUSHRING_ALLREDUCE", "hear").inProcesses([](Comm& comm) {
    for (const size_t count : {1, 300'001}) {
      std::vector<int32_t> values(count, comm.rank() + 1);
      comm.allreduce(values.data(), values.data(), count, HUSHRING_INT32, HUSHRING_SUM);
      EXPECT_TRUE(values == std::vector<int32_t>(count, 6));
    }
    EXPECT_GT(counter("masked_bytes"), 0);
  });
}

TEST_P(Fabrics, MessagesMoveWithNoCallAndOutliveTheirSender) {
  Job job("ab");
  over(job).inProcesses([&](Comm& comm) {
    const std::vector<uint8_t> sent(3 << 20, 7);
    if (comm.rank() == 0) {
      comm.send(sent.data(), sent.size(), 1);
      comm.send(sent.data(), 5, 1);
      return job.arrive();
    }
    std::vector<uint8_t> arrived(sent.size()), last(100);
    Request first = comm.irecv(arrived.data(), arrived.size(), 0), second = comm.irecv(last.data(), last.size(), 0);
    job.await(1);
    EXPECT_EQ(first.wait() + second.wait(), sent.size() + 5);
    EXPECT_TRUE(arrived == sent);
  });
}

// Such a plugin may start only once in a process, and that start is NCCL's.
TEST(VendorsPlugin, IsLeftAloneUnlessTheApiNamesIt) {
  Job job("ab");
  job.set("HUSHRING_TRANSPORT", "plugin:" STRICT_PLUGIN).set("STRICT_PLUGIN_FAULT", "init").inProcesses([](Comm& comm) {
    int32_t value = comm.rank() + 1;
    comm.allreduce(&value, &value, 1, HUSHRING_INT32, HUSHRING_SUM);
    EXPECT_EQ(value, 3);
  });
}

}  // namespace
}  // namespace hushring::test
