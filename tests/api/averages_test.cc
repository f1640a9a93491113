// Averages of floats at both ends of their range. tests/host/reduce_test.cc holds the arithmetic to a reference.
#include "cases.h"
#include "job.h"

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

}  // namespace
}  // namespace hushring::test
