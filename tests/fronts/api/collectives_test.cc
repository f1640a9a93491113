#include <algorithm>
#include <cmath>

#include "fronts/api/cases.h"
#include "fronts/api/job.h"

namespace hushring::test {
namespace {

class Layouts : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(Of, Layouts, testing::Values("a", "ab", "aaa", "abcde", "aabb", "aaabcc", "abcbaca"),
                         [](const auto& each) { return each.param; });

TEST_P(Layouts, EveryAlgorithmTakesAnyCount) {
  Job(GetParam()).inThreads([](Comm& comm) {
    const uint64_t ranks = comm.size();
    uint64_t seed = 0;
    for (const char* algorithm : kAlgorithms) {
      comm.setAlgorithm(algorithm);
      for (const uint64_t count : {0UL, 1UL, ranks - 1, ranks, 1001UL, 5 * kPieceBytes / 8 + 3}) {
        ++seed;
        const hushring_type type = seed % 5 < 2 ? HUSHRING_FLOAT64 : HUSHRING_INT64;
        const bool inPlace = (seed * 37 >> comm.rank() & 1) != 0;
        EXPECT_EQ(run(comm, {.count = count, .type = type, .seed = seed, .inPlace = inPlace}), "") << algorithm;
      }
    }
  });
}

TEST_P(Layouts, RandomCollectivesAreExact) {
  Job(GetParam()).inThreads([](Comm& comm) {
    std::mt19937_64 random(comm.size());
    for (int i = 0; i < 150; ++i) {
      const char* const algorithm = kAlgorithms[random() % std::size(kAlgorithms)];
      comm.setAlgorithm(algorithm);
      EXPECT_EQ(run(comm, randomCase(random, comm, 100'000)), "") << algorithm;
    }
  });
}

TEST_P(Layouts, FloatsHaveTheSameBitsOnEveryRankAndRepeat) {
  Job(GetParam()).inThreads([](Comm& comm) {
    std::mt19937 random(comm.rank());
    for (const char* algorithm : kAlgorithms) {
      comm.setAlgorithm(algorithm);
      for (const size_t count : {37, 20'011}) {
        std::vector<float> input(count);
        for (float& value : input) value = std::ldexp(static_cast<float>(random()) - 2e9F, -(random() % 20));
        input[0] = comm.rank() % 2 ? NAN : -NAN;
        Data first(count * sizeof(float)), again = first, ofRankZero = first;
        comm.allreduce(input.data(), first.data(), count, HUSHRING_FLOAT32, HUSHRING_SUM);
        sleepFor(random() % 3 * 1e-3);  // another order of arrival
        comm.allreduce(input.data(), again.data(), count, HUSHRING_FLOAT32, HUSHRING_SUM);
        comm.broadcast(first.data(), ofRankZero.data(), count, HUSHRING_FLOAT32, 0);
        EXPECT_TRUE(first == again && first == ofRankZero) << algorithm << ", count " << count;
      }
    }
  });
}

TEST_P(Layouts, NoRankLeavesABarrierBeforeAllHaveEntered) {
  Job job(GetParam());
  job.inThreads([&](Comm& comm) {
    for (int late = 0; late < comm.size(); ++late) {
      if (comm.rank() == late) sleepFor(0.02);
      ++job.note(late);
      if (late % 2) {
        comm.ibarrier().wait();
      } else {
        comm.barrier();
      }
      EXPECT_EQ(job.note(late), comm.size());
    }
  });
}

TEST(Collectives, AreExactWithHelperThreadsManySocketsFewStagingSlotsAndShortKeys) {
  Job job("aabc");
  job.set("HUSHRING_THREADS", "3").set("HUSHRING_SOCKETS", "3").set("HUSHRING_POOL_BYTES", "4M");
  job.set("HUSHRING_REKEY_BYTES", "96K").set("HUSHRING_CIPHER", "aes256-gcm").inProcesses([](Comm& comm) {
    std::mt19937_64 random(7);
    for (int i = 0; i < 100; ++i) {
      comm.setAlgorithm(kAlgorithms[i % std::size(kAlgorithms)]);
      EXPECT_EQ(run(comm, randomCase(random, comm, 1'000'000)), "");
    }
    EXPECT_GT(counter("rekeys"), 0);
  });
}

TEST(Collectives, EveryTypeAndOperation) {
  Job("aab").inThreads([](Comm& comm) {
    for (int t = HUSHRING_INT8; t <= HUSHRING_BFLOAT16; ++t) {
      const auto type = static_cast<hushring_type>(t);
      for (int op = HUSHRING_SUM; op <= (isFloat(type) ? HUSHRING_AVG : HUSHRING_XOR); ++op) {
        for (const Kind kind : {Kind::kAllreduce, Kind::kReduceScatter}) {
          EXPECT_EQ(run(comm, {.kind = kind, .count = 333, .type = type, .op = static_cast<hushring_op>(op)}), "");
        }
      }
    }
  });
}

TEST(Collectives, EveryFormInPlaceAndNotBlockingAndNot) {
  Job("abab").inThreads([](Comm& comm) {
    const uint64_t large = 2 * kPieceBytes / 4 + 1;
    const std::vector<uint64_t> uneven = {3, 0, large, 0};
    for (Case what : std::vector<Case>{{Kind::kAllreduce, large},
                                       {Kind::kReduceScatter, large},
                                       {Kind::kReduceScatter, 0, uneven},
                                       {Kind::kAllgather, large},
                                       {Kind::kAllgather, 0, uneven},
                                       {.kind = Kind::kBroadcast, .count = large, .root = 3}}) {
      for (int form = 0; form < 4; ++form) {
        what.inPlace = form & 1;
        what.blocking = form & 2;
        EXPECT_EQ(run(comm, what), "");
      }
    }
  });
}

TEST(Collectives, ALongAllreduceRunsInSlices) {
  Job("aba").inThreads([](Comm& comm) {
    const Case what{.count = 2 * kSliceBytes / 8 + 1, .type = HUSHRING_INT64, .inPlace = comm.rank() > 0};
    EXPECT_EQ(run(comm, what), "");
  });
}

TEST(Collectives, EmptyAndUnreadBuffersMayBeNull) {
  Job("aab").inThreads([](Comm& comm) {
    comm.allreduce(nullptr, nullptr, 0, HUSHRING_FLOAT32, HUSHRING_AVG);
    int value = comm.rank() == 1 ? 7 : 0, copy = 0;
    comm.broadcast(comm.rank() == 1 ? &value : nullptr, &copy, 1, HUSHRING_INT32, 1);
    EXPECT_EQ(copy, 7);
    const uint64_t counts[] = {0, 1, 0};
    comm.reduceScatterv(&copy, comm.rank() == 1 ? &value : nullptr, counts, HUSHRING_INT32, HUSHRING_SUM);
    comm.allgatherv(comm.rank() == 1 ? &value : nullptr, &copy, counts, HUSHRING_INT32);
    EXPECT_EQ(copy, 21);
  });
}

TEST(Collectives, ManyRunInOrderInTheBackgroundBesideMessages) {
  Job job("aab");
  job.inThreads([&](Comm& comm) {
    std::vector<uint64_t> values(20'000, 1);
    std::vector<Request> requests(20);
    for (Request& each : requests) {
      each = comm.iallreduce(values.data(), values.data(), values.size(), HUSHRING_UINT64, HUSHRING_SUM);
    }
    const int rank = comm.rank();
    int neighbour = -1;
    Request sent = comm.isend(&rank, sizeof rank, (rank + 1) % 3);
    comm.recv(&neighbour, sizeof neighbour, (rank + 2) % 3);
    EXPECT_EQ(neighbour, (rank + 2) % 3);
    if (rank > 0) job.await(1);  // so rank 0 can finish only if these move with no call
    requests.back().wait();
    job.arrive();
    for (Request& each : requests) EXPECT_TRUE(each.test());
    EXPECT_EQ(std::ranges::count(values, 3'486'784'401), values.size());  // 3^20
  });
}

TEST(Collectives, APersistentAllreduceStartsManyTimes) {
  Job("aabb").inThreads([](Comm& comm) {
    Case what{.count = 70'001, .type = HUSHRING_FLOAT32, .op = HUSHRING_AVG};
    Buffer input(inputOf(what, 0)), output(inputOf(what, 0));
    comm.setAlgorithm("ml-ring");
    Request request = comm.allreduceInit(input.data(), output.data(), what.count, what.type, what.op);
    EXPECT_TRUE(request.test());
    if (comm.rank() > 0) comm.setAlgorithm("rd");  // the request keeps its own
    for (; what.seed < 10; ++what.seed) {
      input.write(inputOf(what, comm.rank()));
      if (comm.rank() == 0) {
        comm.allreduce(input.data(), output.data(), what.count, what.type, what.op);
      } else {
        request.start();
        request.wait();
      }
      EXPECT_TRUE(output.read() == reductionOf(what, comm.size()));
      comm.barrier();
    }
  });
}

}  // namespace
}  // namespace hushring::test
