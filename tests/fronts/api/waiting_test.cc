// Which calls wait for another rank, and what waiting costs.
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "fronts/api/cases.h"
#include "fronts/api/job.h"

// If set, it counts the yields of this thread. One that spins yields at every poll.
thread_local std::atomic<int>* yieldCount;

extern "C" int sched_yield() noexcept {
  if (yieldCount) ++*yieldCount;
  return static_cast<int>(syscall(SYS_sched_yield));
}

namespace hushring::test {
namespace {

// The most that a connection on loopback holds with Linux's default buffers, and what it adds to a message.
constexpr size_t kSocketBytes = 4'330'000, kHeaderBytes = 32, kTagBytes = 16;

TEST(Waiting, WithinANodeASendEndsAsSoonAsBetweenNodesAndOutlivesItsSender) {
  constexpr size_t kSizes[] = {0, 8, 17, 1000, 32'768, 1 << 20};
  const auto countOf = [](size_t bytes) { return kSocketBytes / (kHeaderBytes + (bytes ? kTagBytes : 0) + bytes); };
  Job job("aa");
  job.inProcesses([&](Applicant& self) {
    {
      Comm comm(self.config);
      if (self.rank == 1) job.await(1);
      for (int lane = 0; const size_t bytes : kSizes) {
        Data expected = pattern(bytes, lane), received(bytes);
        for (size_t i = 0; i < countOf(bytes); ++i) {
          if (bytes > 0) expected[i % bytes] ^= i;
          if (self.rank == 0) {
            comm.send(expected.data(), bytes, 1, lane);
          } else {
            ASSERT_TRUE(comm.recv(received.data(), bytes, 0, lane) == bytes && received == expected)
                << bytes << ' ' << i;
          }
        }
        ++lane;
      }
    }
    job.arrive();
  });
}

// With every bit set, what an earlier lap left in the ring would pass for the label of a message.
TEST(Waiting, AReceiveWithinANodeTakesNoOldBytesForAMessage) {
  Job("a").inThreads([](Comm& comm) {
    const Data ones(300'000, 0xff);
    Data received(ones.size());
    std::mt19937 random(1);
    for (int i = 0; i < 1000; ++i) {
      const size_t bytes = random() % (ones.size() >> random() % 16);
      Request request = comm.irecv(received.data(), received.size(), 0);
      ASSERT_FALSE(request.test());
      comm.send(ones.data(), bytes, 0);
      ASSERT_EQ(request.wait(), bytes);
    }
  });
}

TEST(Waiting, OnAQuietCommunicatorSleepsAlthoughAnotherIsBusy) {
  Job("a").inThreads([](Applicant& self) {
    Comm quiet(self.config), busy(self.config);
    const uint64_t sent = 1;
    std::atomic<int> yields = 0;
    std::jthread waiting([&] {
      uint64_t word = 0;
      yieldCount = &yields;
      quiet.recv(&word, sizeof word, 0);
    });
    // A wait may spin when it begins, which on a loaded machine can be in any round.
    int roundsSpun = 0;
    for (uint64_t round = 0, word = 0; round < 100; ++round) {
      const int before = yields;
      busy.send(&sent, sizeof sent, 0);
      busy.recv(&word, sizeof word, 0);
      sleepFor(0.003);
      roundsSpun += yields != before;
    }
    quiet.send(&sent, sizeof sent, 0);
    EXPECT_LE(roundsSpun, 3);
  });
}

}  // namespace
}  // namespace hushring::test
