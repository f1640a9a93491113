// The counters of real runs, against the table in docs/reference/algorithms.md.
#include <fstream>
#include <map>

#include "fronts/api/cases.h"
#include "fronts/api/job.h"

namespace hushring::test {
namespace {

struct Cost {
  uint64_t rounds, sealed;
};

// Of the busiest rank. Each rank must be a process.
Cost measure(Comm& comm, const char* algorithm, uint64_t bytes) {
  const Cost before{counter("network_rounds"), counter("sealed_bytes_host")};
  std::vector<float> data(bytes / sizeof(float), 1);
  comm.setAlgorithm(algorithm);
  comm.allreduce(data.data(), data.data(), data.size(), HUSHRING_FLOAT32, HUSHRING_SUM);
  EXPECT_TRUE(data == std::vector<float>(data.size(), comm.size())) << algorithm;
  Cost cost{counter("network_rounds") - before.rounds, counter("sealed_bytes_host") - before.sealed};
  comm.allreduce(&cost, &cost, 2, HUSHRING_UINT64, HUSHRING_MAX);
  return cost;
}

constexpr uint64_t kM = 3 << 20;

TEST(Costs, OfFlatAlgorithmsAreTheTables) {
  Job("abcd").inProcesses([](Comm& comm) {
    for (const auto& [algorithm, expected] :
         {std::pair("rd", Cost{2, 2 * kM}), {"rs", {4, 2 * kM * 3 / 4}}, {"ring", {6, 2 * kM * 3 / 4}}}) {
      const Cost cost = measure(comm, algorithm, kM);
      EXPECT_EQ(std::pair(cost.rounds, cost.sealed), std::pair(expected.rounds, expected.sealed)) << algorithm;
    }
  });
}

TEST(Costs, OnFourNodesOfFourAreTheTables) {
  Job("abcdabcdddccbbaa").inProcesses([](Comm& comm) {
    constexpr uint64_t kShare = kM / 4;  // m/l
    const std::map<std::string, Cost> table = {
        {"sl-rd", {2, 2 * kM}},     {"sl-rs", {4, 2 * kM * 3 / 4}},     {"sl-a", {2, 3 * kM}},
        {"ml-rd", {2, 2 * kShare}}, {"ml-rs", {4, 2 * kShare * 3 / 4}}, {"ml-ring", {6, 2 * kShare * 3 / 4}}};
    std::map<std::string, uint64_t> sealed;
    for (const auto& [algorithm, expected] : table) {
      const Cost cost = measure(comm, algorithm.c_str(), kM);
      EXPECT_EQ(std::pair(cost.rounds, cost.sealed), std::pair(expected.rounds, expected.sealed)) << algorithm;
      sealed[algorithm] = cost.sealed;
    }
    for (const char* algorithm : {"ml-rs", "ml-ring", "bruck", "auto"}) {
      EXPECT_LE(measure(comm, algorithm, kM).sealed, 0.26 * sealed["sl-rs"]) << algorithm;
    }
  });
}

TEST(Costs, OfTheMultiLeaderRingStayWithinTheBoundOnThreeNodes) {
  Job("aabbcc").inProcesses([](Comm& comm) {
    const uint64_t before = counter("wire_bytes_sent");
    const Cost cost = measure(comm, "ml-ring", kM);
    EXPECT_EQ(std::pair(cost.rounds, cost.sealed), std::pair(uint64_t{4}, kM * 2 / 3));
    EXPECT_LT(counter("wire_bytes_sent") - before, cost.sealed * 1.01);
  });
}

TEST(Costs, WithinANodeNothingIsSealed) {
  Job("aaa").inProcesses([](Comm& comm) {
    const Cost cost = measure(comm, "auto", kM);
    EXPECT_EQ(cost.rounds + cost.sealed, 0);
    EXPECT_GE(counter("shared_memory_bytes"), kM);
  });
}

TEST(Costs, OfASmallAllreduceOnTwoNodesAreOneExchange) {
  Job("ab").inProcesses([](Comm& comm) {
    const Cost cost = measure(comm, "auto", 16);
    EXPECT_EQ(std::pair(cost.rounds, cost.sealed), std::pair(uint64_t{1}, uint64_t{16}));
  });
}

TEST(Profiles, ThatDifferYieldToRankZeros) {
  const auto sealedWith = [](const char* first, const char* others) {
    Job job("abcd");
    for (int rank = 0; rank < job.size(); ++rank) {
      const std::string path = job.folder() / ("profile" + std::to_string(rank));
      std::ofstream(path) << R"({"version": 1, "link": )" << (rank == 0 ? first : others) << '}';
      job.set("HUSHRING_PROFILE", path, rank);
    }
    job.inProcesses([&](Comm& comm) { job.note(0) = measure(comm, "auto", 64 << 10).sealed; });
    return job.note(0).load();
  };
  const char* const distant = R"({"latency_us": 100000, "gb_per_s": 100})";
  const char* const narrow = R"({"latency_us": 1, "gb_per_s": 0.001})";
  EXPECT_EQ(sealedWith(distant, narrow), sealedWith(distant, distant));
  EXPECT_EQ(sealedWith(narrow, distant), sealedWith(narrow, narrow));
  EXPECT_LT(sealedWith(narrow, distant), sealedWith(distant, narrow));
}

}  // namespace
}  // namespace hushring::test
