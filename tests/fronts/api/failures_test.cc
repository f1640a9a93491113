// Ranks that disagree, die, freeze, leave or are late.
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "fronts/api/cases.h"
#include "fronts/api/job.h"

namespace hushring::test {
namespace {

// Each rank in turn, of a tree three deep, is the odd one.
void expectNamedEverywhere(const std::vector<std::string>& phrases, const std::function<void(Comm&, bool odd)>& call) {
  for (int odd = 0; odd < 5; ++odd) {
    Job("aabbc").inThreads([&](Comm& comm) {
      EXPECT_EQ(run(comm, {.count = 100}), "");
      EXPECT_TRUE(fails(HUSHRING_ERROR_PEER, phrases, [&] { call(comm, comm.rank() == odd); }));
      EXPECT_TRUE(fails(HUSHRING_ERROR_PEER, phrases, [&] { comm.barrier(); }));
    });
  }
}

TEST(Disagreement, OnTheCount) {
  for (const uint64_t other : {0, 300'000}) {
    expectNamedEverywhere({"disagree on the count", "(8 x int32", '(' + std::to_string(other) + " x int32"},
                          [&](Comm& comm, bool odd) { run(comm, {.count = odd ? other : 8}); });
  }
}

TEST(Disagreement, OnEachRanksCount) {
  expectNamedEverywhere({"disagree on the count of each rank"}, [](Comm& comm, bool odd) {
    run(comm, {.kind = Kind::kAllgather, .counts = {1, 1, 1, odd ? 2U : 1U, odd ? 1U : 2U}});
  });
}

TEST(Disagreement, OnTheType) {
  expectNamedEverywhere({"disagree on the type", "x float32", "x int32"}, [](Comm& comm, bool odd) {
    run(comm, {.count = 8, .type = odd ? HUSHRING_FLOAT32 : HUSHRING_INT32});
  });
}

TEST(Disagreement, OnTheOperation) {
  expectNamedEverywhere({"disagree on the operation", "max", "sum"}, [](Comm& comm, bool odd) {
    run(comm, {.kind = Kind::kReduceScatter, .count = 8, .op = odd ? HUSHRING_MAX : HUSHRING_SUM});
  });
}

TEST(Disagreement, OnTheRoot) {
  expectNamedEverywhere({"disagree on the root", "root 2", "root 0"}, [](Comm& comm, bool odd) {
    run(comm, {.kind = Kind::kBroadcast, .count = 8, .root = odd ? 2 : 0});
  });
}

TEST(Disagreement, OnTheCollective) {
  expectNamedEverywhere({"disagree on the collective", "barrier", "broadcast"}, [](Comm& comm, bool odd) {
    if (odd) return comm.barrier();
    run(comm, {.kind = Kind::kBroadcast, .count = 8});
  });
}

TEST(Disagreement, OnTheAlgorithm) {
  expectNamedEverywhere({"disagree on the algorithm", "ml-ring)", "rd)"}, [](Comm& comm, bool odd) {
    comm.setAlgorithm(odd ? "ml-ring" : "rd");
    run(comm, {.count = 8});
  });
}

// Rank 2 is the one that goes: on the node of all the others, on a node of its own, or with one of them.
class Loss : public testing::TestWithParam<std::string> {
 protected:
  static constexpr int kVictim = 2;

  // The others wait in a collective, in a receive, and in a send.
  void expectOthersFail(int signal, const std::string& phrase) {
    Job job(GetParam());
    job.withShortTimeout().doom(kVictim).inProcesses([&](Comm& comm) {
      Data data(32 << 20);
      EXPECT_EQ(run(comm, {.count = 1000}), "");
      job.arrive();
      job.await(job.size());
      if (comm.rank() == kVictim) raise(signal);
      const auto start = std::chrono::steady_clock::now();
      const auto call = [&] {
        if (comm.rank() == 1) comm.recv(data.data(), 1, kVictim);
        if (comm.rank() == 3) comm.send(data.data(), data.size(), kVictim);
        if (comm.rank() % 2 == 0) run(comm, {.count = 1000});
      };
      EXPECT_FAILURE(call(), HUSHRING_ERROR_PEER, "rank 2", phrase);
      // The margin is for a busy machine.
      EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::seconds(Job::kShortTimeout + 2));
    });
  }
};

INSTANTIATE_TEST_SUITE_P(Among, Loss, testing::Values("aaaaa", "aabaa", "abbcc"),
                         [](const auto& each) { return each.param; });

// The wording depends on who notices first: a connection that ends, or one that cannot be made.
TEST_P(Loss, OfADeadRankFailsTheOthers) { expectOthersFail(SIGKILL, ""); }

TEST_P(Loss, OfAFrozenRankFailsTheOthers) { expectOthersFail(SIGSTOP, "frozen"); }

TEST_P(Loss, OfARankThatLeftFailsACollective) {
  Job(GetParam()).withShortTimeout().inThreads([](Comm& comm) {
    comm.barrier();
    if (comm.rank() != kVictim) {
      EXPECT_FAILURE(run(comm, {.count = 1000}), HUSHRING_ERROR_PEER, "rank 2");
    }
  });
}

TEST_P(Loss, OfARankThatLeftFailsOnlyThoseThatNeedIt) {
  Job job(GetParam());
  job.withShortTimeout().inThreads([&](Comm& comm) {
    int value = comm.rank();
    if (comm.rank() == 4) {
      sleepFor(Job::kShortTimeout / 2.0);
      comm.send(&value, sizeof value, 3);
    } else if (comm.rank() == 3) {
      comm.recv(&value, sizeof value, 4);
      EXPECT_EQ(value, 4);
      EXPECT_FAILURE(comm.recv(&value, sizeof value, kVictim), HUSHRING_ERROR_PEER, "rank 2 has left");
    }
  });
}

TEST(Lateness, IsNoFailure) {
  Job("aabb").withShortTimeout().inProcesses([](Comm& comm) {
    Data data = pattern(16 << 20, comm.rank());
    if (comm.rank() == 1) sleepFor(2 * Job::kShortTimeout);
    // While rank 1 is away, one rank sends to it, one receives from it, and one is in a collective.
    if (comm.rank() == 2) comm.send(data.data(), data.size(), 1);
    if (comm.rank() == 1) comm.recv(data.data(), data.size(), 2);
    if (comm.rank() == 1) comm.send(data.data(), data.size(), 0);
    if (comm.rank() == 0) comm.recv(data.data(), data.size(), 1);
    EXPECT_EQ(run(comm, {.count = 1000}), "");
    EXPECT_TRUE(data == pattern(data.size(), std::max(comm.rank(), 2)));
  });
}

TEST(Abort, EndsEveryWaitOnEveryRank) {
  Job("aabb").inThreads([](Comm& comm) {
    int value = 0;
    if (comm.rank() != 3) {
      EXPECT_FAILURE(comm.barrier(), HUSHRING_ERROR_PEER, "aborted", "rank 3");
      return;
    }
    Request pending = comm.irecv(&value, sizeof value, 2);
    std::jthread waiter([&] { EXPECT_FAILURE(comm.recv(&value, sizeof value, 0), HUSHRING_ERROR_USAGE, "aborted"); });
    sleepFor(0.1);
    comm.abort();
    EXPECT_FAILURE(pending.test(), HUSHRING_ERROR_USAGE, "aborted");
    comm.abort();
  });
}

// The sanitizers would see a buffer that is used after the call has returned.
TEST(Abort, InMidTransferGivesTheBuffersBack) {
  Job("aab").set("HUSHRING_THREADS", "3").inThreads([](Applicant& self) {
    for (int round = 0; round < 9; ++round) {
      Comm comm(self.config);
      std::vector<float> data(2 << 20);
      std::jthread aborter([&] {
        sleepFor(0.02 + round * 0.003);
        if (comm.rank() == round % 3) comm.abort();
      });
      const auto forEver = [&] {
        for (;;) comm.allreduce(data.data(), data.data(), data.size(), HUSHRING_FLOAT32, HUSHRING_SUM);
      };
      EXPECT_FAILURE(forEver(), comm.rank() == round % 3 ? HUSHRING_ERROR_USAGE : HUSHRING_ERROR_PEER, "aborted");
      data = std::vector<float>();
    }
  });
}

}  // namespace
}  // namespace hushring::test
