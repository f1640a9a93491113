// Averages of floats at both ends of their range. tests/unit/host/reduce_test.cc holds the arithmetic to a reference.
#include "fronts/api/cases.h"
#include "fronts/api/job.h"

namespace hushring::test {
namespace {

TEST(Averages, NeitherOverflowNorUnderflowUnderAnyAlgorithm) {
  for (const char* hosts : {"a", "aa", "abc", "aabb", "abcab"}) {
    for (const char* allreduce : {"gcm", "hear"}) {
      Job(hosts).set("HUSHRING_ALLREDUCE", allreduce).inThreads([](Comm& comm) {
        for (const char* algorithm : kAlgorithms) {
          comm.setAlgorithm(algorithm);
          EXPECT_EQ(averageExtremes(comm, kHostMemory), "") << algorithm;
        }
      });
    }
  }
}

// float16 is summed as float32, so its pieces in the caller's buffers are half as long.
TEST(Averages, OfManyPiecesAreExactInPlaceOrNot) {
  Job("aab").inThreads([](Comm& comm) {
    for (const hushring_type type : {HUSHRING_FLOAT16, HUSHRING_BFLOAT16}) {
      for (const Kind kind : {Kind::kAllreduce, Kind::kReduceScatter}) {
        EXPECT_EQ(run(comm, {.kind = kind,
                             .count = kPieceBytes * 2 / 3,
                             .type = type,
                             .op = HUSHRING_AVG,
                             .inPlace = comm.rank() != 1}),
                  "");
      }
    }
  });
}

TEST(Averages, OfALongReduceScatterAreExactWithUnevenBlocks) {
  Job("aba").inThreads([](Comm& comm) {
    const std::vector<uint64_t> counts = {3'000'001, 1, 1'300'000};
    EXPECT_EQ(run(comm, {.kind = Kind::kReduceScatter,
                         .counts = counts,
                         .type = HUSHRING_FLOAT16,
                         .op = HUSHRING_AVG,
                         .inPlace = comm.rank() == 0}),
              "");
  });
}

TEST(Averages, OfALongReduceScatterNeedNoCopyOfTheInput) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's shadow memory would count as the library's";
#endif
  Job("ab").inProcesses([](Comm& comm) {
    constexpr uint16_t kLargest = 0x7bff;
    std::vector<uint16_t> values(48 << 20, kLargest);
    const size_t count = values.size() / 2;
    const uint64_t before = processStatus("VmHWM");
    comm.reduceScatter(values.data(), &values[comm.rank() * count], count, HUSHRING_FLOAT16, HUSHRING_AVG);
    EXPECT_LT((processStatus("VmHWM") - before) << 10, values.size() * sizeof(float) / 2);
    EXPECT_TRUE(values[count - 1] == kLargest && values[count] == kLargest);
  });
}

}  // namespace
}  // namespace hushring::test
