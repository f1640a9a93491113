// The rendezvous, host ids, keys and parties.
#include <cstdio>
#include <cstring>
#include <fstream>

#include "fronts/api/cases.h"
#include "fronts/api/job.h"

namespace hushring::test {
namespace {

// A party for each rank, with what `hushring pubkey` prints for it.
struct Parties {
  explicit Parties(const Job& job) {
    for (int rank = 0; rank <= job.size(); ++rank) {  // the last is a stranger
      files.push_back(job.key("party" + std::to_string(rank)));
      // NOLINTNEXTLINE(bugprone-command-processor): the path is the test's own
      FILE* const command = popen(("'" HUSHRING_COMMAND "' pubkey '" + files.back() + "'").c_str(), "r");
      char line[128] = "";
      EXPECT_TRUE(std::fgets(line, sizeof line, command));
      EXPECT_EQ(pclose(command), 0);
      texts.emplace_back(line);
    }
  }

  // `owners` says whose key this rank takes each rank's to be.
  Comm join(Applicant& self, const std::vector<int>& owners) const {
    std::vector<const char*> keys(owners.size());
    for (size_t rank = 0; rank < keys.size(); ++rank) keys[rank] = texts[owners[rank]].c_str();
    self.config.public_keys = keys.data();
    if (!self.config.key_file) self.config.key_file = files[owners[self.rank]].c_str();
    return Comm(self.config);
  }

  std::vector<std::string> files, texts;
};

// Which rank finds a fault first, and so which status the others get, is a race.
void expectRefusal(const std::function<void()>& join, const std::string& phrase = "") {
  try {
    join();
    ADD_FAILURE() << "it joined";
  } catch (const Failure& failure) {
    EXPECT_NE(failure.status(), HUSHRING_ERROR_INTERNAL) << failure.what();
    EXPECT_TRUE(std::strstr(failure.what(), phrase.c_str())) << failure.what();
  }
}

class Meeting : public testing::TestWithParam<std::string> {
 protected:
  Job& job(const std::string& hosts) {
    job_ = std::make_unique<Job>(hosts);
    return GetParam() == "address" ? job_->byAddress() : *job_;
  }

 private:
  std::unique_ptr<Job> job_;
};

INSTANTIATE_TEST_SUITE_P(By, Meeting, testing::Values("address", "store"), [](const auto& each) { return each.param; });

TEST_P(Meeting, FindsTheNodesWhoeverComesLast) {
  job("cabac").inProcesses([](Applicant& self) {
    for (int last = 0; last < 5; ++last) {
      if (self.rank == last) sleepFor(0.05);
      Comm comm(self.config);
      EXPECT_EQ(std::tuple(comm.rank(), comm.size(), comm.nodes()), std::tuple(self.rank, 5, 3));
      for (int rank = -1; rank <= 5; ++rank)
        EXPECT_EQ(comm.nodeOf(rank), std::vector({-1, 0, 1, 2, 1, 0, -1})[rank + 1]);
      EXPECT_EQ(run(comm, {.count = 10}), "");
    }
  });
}

TEST_P(Meeting, KeepsCommunicatorsApart) {
  job("aabb").inThreads([](Applicant& self) {
    Comm world(self.config);
    self.config.name = self.rank % 2 ? "odd" : "even";
    self.config.creation = 77;
    self.config.rank = self.rank / 2;
    self.config.size = 2;
    Comm half(self.config);
    int sum = self.rank, total = self.rank;
    Request request = world.iallreduce(&total, &total, 1, HUSHRING_INT32, HUSHRING_SUM);
    half.allreduce(&sum, &sum, 1, HUSHRING_INT32, HUSHRING_SUM);
    request.wait();
    EXPECT_EQ(std::pair(sum, total), std::pair(self.rank % 2 ? 4 : 2, 6));
  });
}

TEST_P(Meeting, LetsEachRankLeaveAsSoonAsItIsDone) {
  job("aabcc").inProcesses([](Applicant& self) {
    std::mt19937_64 random(3);
    for (int round = 0; round < 30; ++round) {
      Comm comm(self.config);
      for (int call = 0; call < round % 3; ++call) EXPECT_EQ(run(comm, randomCase(random, comm, 50'000)), "");
    }
  });
}

TEST_P(Meeting, NamesAnAbsentRank) {
  job("aabb").withShortTimeout().inThreads([](Applicant& self) {
    if (self.rank == 2) return;
    EXPECT_FAILURE(Comm{self.config}, HUSHRING_ERROR_PEER, "rank 2 of 4 did not join within 3 s");
  });
}

TEST_P(Meeting, FailsWithoutRankZero) {
  job("aab").withShortTimeout().inThreads([](Applicant& self) {
    if (self.rank == 0) return;
    EXPECT_FAILURE(Comm{self.config}, HUSHRING_ERROR_PEER, "rank 0", "HUSHRING_TIMEOUT");
  });
}

TEST_P(Meeting, NamesADifferenceInSettingsOnEveryRank) {
  for (const int odd : {0, 2}) {
    job("aab").set("HUSHRING_CIPHER", "aes256-gcm", odd).inProcesses([](Applicant& self) {
      EXPECT_FAILURE(Comm{self.config}, HUSHRING_ERROR_USAGE, "HUSHRING_CIPHER", "aes128-gcm", "aes256-gcm");
    });
    job("aab").set("HUSHRING_ALGO", "ring", odd).inProcesses([](Applicant& self) {
      EXPECT_FAILURE(Comm{self.config}, HUSHRING_ERROR_USAGE, "HUSHRING_ALGO", "auto", "ring");
    });
  }
}

TEST_P(Meeting, NamesADifferenceInSizeOnEveryRank) {
  for (const auto& [odd, size] : {std::pair(0, 4), {2, 4}, {1, 2}}) {
    job("aab").withShortTimeout().inThreads([odd = odd, size = size](Applicant& self) {
      if (self.rank == odd) self.config.size = size;
      expectRefusal([&] { Comm{self.config}; }, "disagree on the number of ranks");
    });
  }
}

TEST_P(Meeting, RefusesAnotherJobKey) {
  Job& ranks = job("aab");
  const std::string other = ranks.key("other");
  ranks.withShortTimeout().inThreads([&](Applicant& self) {
    if (self.rank == 1) self.config.key_file = other.c_str();
    expectRefusal([&] { Comm{self.config}; }, "key");
  });
}

TEST_P(Meeting, SealsBetweenPartiesOnOneHost) {
  Job& ranks = job("aaa").set("HUSHRING_KEY_FILE", "");
  const Parties parties(ranks);
  ranks.inProcesses([&](Applicant& self) {
    Comm comm = parties.join(self, {0, 1, 2});
    EXPECT_EQ(comm.nodes(), 3);
    Data data = pattern(1000, self.rank);
    comm.send(data.data(), data.size(), (self.rank + 1) % 3);
    comm.recv(data.data(), data.size(), (self.rank + 2) % 3);
    EXPECT_EQ(data, pattern(1000, (self.rank + 2) % 3));
    EXPECT_EQ(counter("sealed_bytes_host"), 1000);
    EXPECT_EQ(run(comm, {.count = 100'000}), "");
    EXPECT_EQ(counter("shared_memory_bytes"), 0);
  });
}

TEST_P(Meeting, RefusesAStrangerAndSwappedParties) {
  for (const std::vector<int>& view : {std::vector{0, 1, 3}, {1, 0, 2}}) {
    Job& ranks = job("aaa");
    const Parties parties(ranks);
    ranks.withShortTimeout().inThreads([&](Applicant& self) {
      expectRefusal([&] { parties.join(self, self.rank == 2 ? view : std::vector{0, 1, 2}); }, "key");
    });
  }
}

// Each run is new processes, whose creation numbers start again.
TEST(Store, ThatEarlierRunsHaveUsedServesARestartedJob) {
  Job job("aab");
  for (const auto& [late, size] : {std::pair(0, 3), {0, 3}, {2, 3}, {0, 2}, {1, 3}}) {
    job.inProcesses([late = late, size = size](Applicant& self) {
      if (self.rank >= size) return;
      self.config.size = size;
      if (self.rank == late) sleepFor(0.1);
      Comm comm(self.config);
      EXPECT_EQ(run(comm, {.count = 10}), "");
    });
  }
}

TEST(Store, HasATimeOutOfItsOwn) {
  Job("ab").inThreads([](Applicant& self) {
    self.config.store_timeout_ms = 200;
    self.config.creation = self.rank;
    EXPECT_FAILURE(Comm{self.config}, HUSHRING_ERROR_PEER, "of 2 did not join within 200 ms");
    self.config.store_timeout_ms = UINT64_MAX;
    self.config.creation = 2;
    if (self.rank == 1) sleepFor(0.3);
    Comm(self.config).barrier();
  });
}

TEST(PartyKeys, DoNotGoWithMasks) {
  Job job("ab");
  const Parties parties(job);
  job.set("HUSHRING_ALLREDUCE", "hear").inThreads([&](Applicant& self) {
    EXPECT_FAILURE(parties.join(self, {0, 1}), HUSHRING_ERROR_USAGE, "parties cannot use HUSHRING_ALLREDUCE=hear");
  });
}

TEST(PartyKeys, AreCheckedBeforeTheRendezvous) {
  Job job("a");
  Parties parties(job);
  parties.texts.emplace_back("hushring");
  job.inThreads([&](Applicant& self) {
    self.config.size = 2;
    EXPECT_FAILURE(parties.join(self, {0, 0}), HUSHRING_ERROR_USAGE, "same public key");
    EXPECT_FAILURE(parties.join(self, {0, 2}), HUSHRING_ERROR_USAGE, "public key of rank 1", "hushring pubkey");
    self.config.key_file = parties.files[1].c_str();
    EXPECT_FAILURE(parties.join(self, {0, 1}), HUSHRING_ERROR_USAGE, "not the one listed for rank 0");
  });
}

TEST(PartyKeys, OfSomePartiesAreCheckedAgainstTheFile) {
  Job job("a");
  const Parties parties(job);
  const std::string file = job.folder() / "parties.json";
  const auto entry = [&](int party) { return R"({"public_key": ")" + parties.texts[party].substr(0, 51) + "\"}"; };
  std::ofstream(file) << R"({"version": 1, "address": "127.0.0.1:1", "parties": [)" << entry(0) << ',' << entry(1)
                      << "]}";
  job.inThreads([&](Applicant& self) {
    const auto join = [&](std::vector<int> numbers) {
      self.config.parties = numbers.data();
      self.config.size = static_cast<int>(numbers.size());
      return Comm(self.config);
    };
    self.config.key_file = parties.files[1].c_str();
    EXPECT_FAILURE(join({1}), HUSHRING_ERROR_USAGE, "needs a party file");
    self.config.party_file = file.c_str();
    EXPECT_FAILURE(join({1, 2}), HUSHRING_ERROR_USAGE, "has no party 2");
    EXPECT_FAILURE(join({-1}), HUSHRING_ERROR_USAGE, "has no party -1");
    EXPECT_FAILURE(join({1, 1}), HUSHRING_ERROR_USAGE, "same public key");
    EXPECT_FAILURE(join({0}), HUSHRING_ERROR_USAGE, "not the one listed");
    EXPECT_EQ(join({1}).size(), 1);
  });
}

TEST(HostIds, ComeFromTheConfigurationThenOurVariableThenNcclsThenTheMachine) {
  Job job("aaaaxa");
  job.set("HUSHRING_HOSTID", "x", 2).set("NCCL_HOSTID", "y", 2).set("NCCL_HOSTID", "x", 3);
  job.set("HUSHRING_HOSTID", "y", 4).set("NCCL_HOSTID", "y", 5).inProcesses([](Applicant& self) {
    if (self.rank != 4) self.config.host_id = nullptr;
    const Comm comm(self.config);
    EXPECT_EQ(comm.nodeOf(self.rank), std::vector({0, 0, 1, 1, 1, 2})[self.rank]);
  });
}

}  // namespace
}  // namespace hushring::test
