// Tagged messages, and receives from any peer.
#include <numeric>

#include "fronts/api/cases.h"
#include "fronts/api/job.h"

namespace hushring::test {
namespace {

class Tags : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(Among, Tags, testing::Values("aaa", "abc"), [](const auto& each) { return each.param; });

// Every rank, itself included, sends the same list to rank 0, which asks for the tags in a shuffled order.
TEST_P(Tags, GiveEachReceiveTheOldestMessageThatFits) {
  Job(GetParam()).inProcesses([](Comm& comm) {
    constexpr uint64_t kTags[] = {0, 63, uint64_t{1} << 32, UINT64_MAX};
    for (unsigned seed = 0; seed < 6; ++seed) {
      std::mt19937 random(seed);
      std::vector<uint64_t> tags(40), sizes(tags.size());
      for (uint64_t& tag : tags) tag = kTags[random() % 4];
      for (uint64_t& size : sizes) size = random() % 4 * (random() % 2000);
      if (seed < 2) sizes[random() % 10] = 6'000'001;  // more than a lane holds
      const auto contents = [&](size_t index, int sender) { return pattern(sizes[index], 3 * index + sender); };
      std::vector<Data> sent(tags.size());
      std::vector<Request> sends(tags.size());
      for (size_t i = 0; i < tags.size(); ++i) {
        sent[i] = contents(i, comm.rank());
        sends[i] = comm.isendTagged(sent[i].data(), sent[i].size(), 0, tags[i]);
      }
      if (comm.rank() == 0) {
        std::vector<size_t> order(3 * tags.size());
        std::iota(order.begin(), order.end(), 0);
        std::ranges::shuffle(order, random);
        std::map<std::pair<int, uint64_t>, size_t> searchFrom;
        Data data(std::ranges::max(sizes));
        for (const size_t each : order) {
          const uint64_t tag = tags[each / 3];
          const int peer = tag == kTags[seed % 4] ? HUSHRING_ANY_PEER : static_cast<int>(each % 3);
          int source = -1;
          const auto bytes =
              static_cast<ptrdiff_t>(comm.irecvTagged(data.data(), data.size(), peer, tag, &source).wait());
          ASSERT_TRUE(peer == HUSHRING_ANY_PEER || source == peer);
          size_t& index = searchFrom[{source, tag}];
          while (tags.at(index) != tag) ++index;
          ASSERT_TRUE(Data(data.begin(), data.begin() + bytes) == contents(index++, source)) << "seed " << seed;
        }
      }
      comm.barrier();
    }
  });
}

TEST_P(Tags, GoToTheOldestReceiveThatFits) {
  Job(GetParam()).inThreads([](Comm& comm) {
    int got[3] = {};
    std::vector<Request> receives;
    if (comm.rank() == 0) {
      receives.push_back(comm.irecvTagged(&got[0], sizeof(int), 2, 5));
      receives.push_back(comm.irecvTagged(&got[1], sizeof(int), HUSHRING_ANY_PEER, 5));
      receives.push_back(comm.irecvTagged(&got[2], sizeof(int), 1, 5));
    }
    comm.barrier();
    for (int value = 1; value <= (3 - comm.rank()) % 3; ++value) comm.isendTagged(&value, sizeof value, 0, 5).wait();
    receives.clear();
    if (comm.rank() == 0) {
      EXPECT_EQ(std::vector(got, got + 3), std::vector({1, 1, 2}));
    }
  });
}

TEST_P(Tags, FromAnyPeerOutliveThePeersThatLeave) {
  for (const bool speaks : {false, true}) {
    Job job(GetParam());
    job.withShortTimeout().inProcesses([&](Applicant& self) {
      int value = self.rank, source = -1;
      {
        Comm comm(self.config);
        if (self.rank == 2) {
          job.await(1);
          sleepFor(1);  // for longer than a receive that names a peer that has left lasts
        }
        if (self.rank == 2 || (self.rank == 1 && speaks)) comm.isendTagged(&value, sizeof value, 0, 7).wait();
        for (int sender = 2 - speaks; self.rank == 0 && sender <= 2; ++sender) {
          comm.irecvTagged(&value, sizeof value, HUSHRING_ANY_PEER, 7, &source).wait();
          EXPECT_EQ(std::pair(value, source), std::pair(sender, sender));
        }
        if (self.rank == 0) {
          EXPECT_FAILURE(comm.irecvTagged(&value, 4, 1, 7).wait(), HUSHRING_ERROR_PEER, "rank 1");
        }
      }
      if (self.rank == 1) job.arrive();
    });
  }
}

TEST_P(Tags, FromAnyPeerFailWhenOneDies) {
  Job(GetParam()).doom(1).inProcesses([](Comm& comm) {
    if (comm.rank() == 1) _exit(0);
    EXPECT_FAILURE(comm.irecvTagged(nullptr, 0, HUSHRING_ANY_PEER, 0).wait(), HUSHRING_ERROR_PEER, "rank 1");
  });
}

TEST(MisusedTags, AreNamed) {
  const auto onRankZero = [](const std::function<void(Comm&)>& send, const std::function<void(Comm&)>& receive) {
    Job job("ab");
    job.inThreads([&](Comm& comm) {
      (comm.rank() == 0 ? receive : send)(comm);
      job.arrive();
      job.await(2);
    });
  };
  uint64_t words[2] = {};
  const auto sendTwo = [&](Comm& comm) {
    const Request first = comm.isendTagged(words, 8, 0, 1), second = comm.isendTagged(words, 0, 0, 2);
  };
  onRankZero(sendTwo, [](Comm& comm) {
    uint32_t small = 0;
    EXPECT_FAILURE(comm.isendTagged(&small, 4, HUSHRING_ANY_PEER, 0), HUSHRING_ERROR_USAGE, "the peer is -1");
    EXPECT_FAILURE(comm.irecvTagged(&small, 4, -2, 0), HUSHRING_ERROR_USAGE, "the peer is -2");
    comm.irecvTagged(&small, 4, 1, 2).wait();
    EXPECT_FAILURE(comm.irecvTagged(&small, 4, 1, 1).wait(), HUSHRING_ERROR_USAGE, "8 bytes is larger");
  });
  onRankZero(sendTwo, [](Comm& comm) {
    comm.irecvTagged(nullptr, 0, 1, 2).wait();
    EXPECT_FAILURE(comm.recv(nullptr, 0, 1), HUSHRING_ERROR_USAGE, "both with and without tags");
  });
  onRankZero([&](Comm& comm) { comm.isend(words, 8, 0); },
             [](Comm& comm) {
               EXPECT_FAILURE(comm.irecvTagged(nullptr, 0, 1, 0).wait(), HUSHRING_ERROR_PEER, "without a tag");
             });
  words[1] = UINT64_MAX;  // as an envelope, this announces more than is ever held
  onRankZero([&](Comm& comm) { comm.isend(words, sizeof words, 0); },
             [](Comm& comm) {
               EXPECT_FAILURE(comm.irecvTagged(nullptr, 0, 1, 9).wait(), HUSHRING_ERROR_USAGE, "more than 4 GiB");
             });
}

}  // namespace
}  // namespace hushring::test
