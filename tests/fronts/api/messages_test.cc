#include <thread>

#include "fronts/api/cases.h"
#include "fronts/api/job.h"

namespace hushring::test {
namespace {

// More than the sockets or the shared ring can hold.
constexpr size_t kLarge = 24 << 20;

class Messages : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(Between, Messages, testing::Values("aa", "ab"), [](const auto& each) { return each.param; });

TEST_P(Messages, OfAnySizeArriveWholeAndInOrder) {
  Job(GetParam()).inProcesses([](Comm& comm) {
    std::vector<size_t> sizes = {0, 1, 32'767, 32'768, 131'072, 131'073, 0, 1 << 20, 3'000'001};
    for (std::mt19937 random(1); sizes.size() < 100;) sizes.push_back(random() % 5000);
    std::vector<Data> buffers(sizes.size());
    std::vector<Request> requests(sizes.size());
    for (size_t i = 0; i < sizes.size(); ++i) {
      Data& data = buffers[i] = comm.rank() == 0 ? pattern(sizes[i], i) : Data(sizes[i] + 9);
      requests[i] =
          comm.rank() == 0 ? comm.isend(data.data(), data.size(), 1) : comm.irecv(data.data(), data.size(), 0);
    }
    for (size_t i = sizes.size(); i-- > 0;) {
      EXPECT_EQ(requests[i].wait(), sizes[i]);
      Data expected = pattern(sizes[i], i);
      expected.resize(buffers[i].size());
      EXPECT_TRUE(buffers[i] == expected) << "message " << i;
    }
  });
}

TEST_P(Messages, CrossInBothDirectionsAtOnce) {
  Job(GetParam()).inThreads([](Comm& comm) {
    const int peer = 1 - comm.rank();
    const Data ours = pattern(kLarge, comm.rank());
    Data theirs(kLarge);
    Request received = comm.irecv(theirs.data(), kLarge, peer);
    comm.send(ours.data(), kLarge, peer);
    while (!received.test()) std::this_thread::yield();
    EXPECT_TRUE(theirs == pattern(kLarge, peer));
  });
}

TEST_P(Messages, AStalledLaneHoldsUpNoOther) {
  Job(GetParam()).inThreads([](Comm& comm) {
    Data large = pattern(kLarge, comm.rank());
    int small = comm.rank() == 0 ? 42 : 0;
    if (comm.rank() == 0) {
      Request stalled = comm.isend(large.data(), kLarge, 1, 0);
      comm.send(&small, sizeof small, 1, HUSHRING_LANES - 1);
      comm.barrier();
      return;
    }
    comm.recv(&small, sizeof small, 0, HUSHRING_LANES - 1);
    comm.barrier();
    comm.recv(large.data(), kLarge, 0, 0);
    EXPECT_EQ(small, 42);
    EXPECT_TRUE(large == pattern(kLarge, 0));
  });
}

TEST_P(Messages, ThreadsUseLanesBesideCollectives) {
  Job(GetParam()).inThreads([](Comm& comm) {
    const auto talk = [&](int lane) {
      for (size_t i = 0; i < 60; ++i) {
        const Data ours = pattern(i * i * 50, lane * 2 + comm.rank());
        Data theirs(ours.size());
        Request sent = comm.isend(ours.data(), ours.size(), 1 - comm.rank(), lane);
        EXPECT_EQ(comm.recv(theirs.data(), theirs.size(), 1 - comm.rank(), lane), ours.size());
        EXPECT_TRUE(theirs == pattern(ours.size(), lane * 2 + 1 - comm.rank()));
      }
    };
    const std::jthread threads[] = {std::jthread(talk, 0), std::jthread(talk, 1), std::jthread(talk, 40)};
    for (uint64_t i = 0; i < 60; ++i) EXPECT_EQ(run(comm, {.count = i * 100, .seed = i}), "");
  });
}

TEST_P(Messages, ThreadsShareALane) {
  Job(GetParam()).inThreads([](Comm& comm) {
    constexpr int kEach = 200;
    if (comm.rank() == 0) {
      const auto send = [&](int thread) {
        for (int value = thread * kEach; value < (thread + 1) * kEach; ++value) comm.send(&value, sizeof value, 1);
      };
      const std::jthread threads[] = {std::jthread(send, 0), std::jthread(send, 1), std::jthread(send, 2)};
      return;
    }
    int next[] = {0, kEach, 2 * kEach};
    for (int i = 0, value = 0; i < 3 * kEach; ++i) {
      comm.recv(&value, sizeof value, 0);
      ASSERT_EQ(value, next[value / kEach % 3]++);
    }
  });
}

TEST_P(Messages, MoveWithNoCall) {
  Job job(GetParam());
  job.inProcesses([&](Comm& comm) {
    // Each rank in turn starts its end, once its background thread has gone to sleep, and stays out of the library.
    for (int absent = 0; absent < 2; ++absent) {
      Data data = comm.rank() == 0 ? pattern(kLarge, absent) : Data(kLarge);
      sleepFor(0.05);
      Request request = comm.rank() == 0 ? comm.isend(data.data(), kLarge, 1) : comm.irecv(data.data(), kLarge, 0);
      if (comm.rank() == absent) job.await(1, absent);
      request.wait();
      job.arrive(absent);
      EXPECT_TRUE(data == pattern(kLarge, absent));
    }
  });
}

TEST_P(Messages, OneThatIsTooLargeFailsBothRanks) {
  Job(GetParam()).inThreads([](Comm& comm) {
    Data data(101, comm.rank());
    if (comm.rank() == 0) {
      EXPECT_FAILURE((comm.send(data.data(), 101, 1), comm.barrier()), HUSHRING_ERROR_PEER, "101 bytes", "of 100",
                     "found by rank 1");
    } else {
      EXPECT_FAILURE(comm.recv(data.data(), 100, 0), HUSHRING_ERROR_USAGE, "rank 0", "101 bytes", "of 100");
      EXPECT_EQ(data, Data(101, 1));
    }
  });
}

TEST_P(Messages, OutliveTheirSender) {
  Job job(GetParam());
  job.withShortTimeout().inProcesses([&](Applicant& self) {
    Data data = pattern(1000, self.rank);
    if (self.rank == 0) {
      Comm(self.config).send(data.data(), data.size(), 1, 3);
      return job.arrive();
    }
    Comm comm(self.config);
    job.await(1);
    sleepFor(Job::kShortTimeout / 2.0);
    comm.recv(data.data(), data.size(), 0, 3);
    EXPECT_EQ(data, pattern(1000, 0));
  });
}

TEST_P(Messages, GoToTheRankItself) {
  Job(GetParam()).inThreads([](Comm& comm) {
    const Data sent = pattern(3 << 20, comm.rank());
    Data received(sent.size());
    Request request = comm.isend(sent.data(), sent.size(), comm.rank(), 5);
    comm.recv(received.data(), received.size(), comm.rank(), 5);
    EXPECT_TRUE(received == sent);
  });
}

}  // namespace
}  // namespace hushring::test
