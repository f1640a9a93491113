// Bad arguments, and the lives of requests, communicators and processes.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <set>

#include "fronts/api/cases.h"
#include "fronts/api/job.h"

namespace hushring::test {
namespace {

namespace fs = std::filesystem;

#define EXPECT_REFUSED(call, ...) EXPECT_FAILURE(call, HUSHRING_ERROR_USAGE, __VA_ARGS__)

size_t entriesIn(const fs::path& folder) { return std::distance(fs::directory_iterator(folder), {}); }

double cpuSeconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

TEST(BadArguments, OfAConfigurationAreNamed) {
  Job("a").inThreads([](Applicant& self) {
    const auto with = [&](auto member, auto value) {
      hushring_config config = self.config;
      config.*member = value;
      const Comm comm(config);
    };
    using Config = hushring_config;
    EXPECT_REFUSED(with(&Config::struct_size, 0), "HUSHRING_CONFIG_INIT");
    EXPECT_REFUSED(with(&Config::struct_size, sizeof(Config) + 8), "later release");
    EXPECT_REFUSED(with(&Config::rank, 1), "rank 1 of 1");
    EXPECT_REFUSED(with(&Config::rank, -2), "rank is -2");
    EXPECT_REFUSED(with(&Config::rank, -1), "both the rank and the size");
    EXPECT_REFUSED(with(&Config::size, 65'537), "65536");
    EXPECT_REFUSED(with(&Config::address, "127.0.0.1"), "HOST:PORT");
    EXPECT_REFUSED(with(&Config::address, "127.0.0.1:1"), "not both");
    EXPECT_REFUSED(with(&Config::host_id, ""), "host id is empty");
    EXPECT_REFUSED(with(&Config::key_file, "/no/such/key"), "/no/such/key");
    EXPECT_REFUSED(check(hushring_comm_create(&self.config, nullptr)), "`comm` is null");

    hushring_store store{};
    EXPECT_REFUSED(with(&Config::store, &store), "`set` and `get`");
    store = *self.config.store;
    store.get = [](void*, const char*, void*, size_t, int) { return -5; };
    self.config.size = 2;
    EXPECT_FAILURE(with(&Config::store, &store), HUSHRING_ERROR_SYSTEM, "the store returned -5");
  });
}

TEST(BadArguments, InTheEnvironmentAreNamed) {
  for (const auto& [name, value] : {std::pair("HUSHRING_KEY_FILE", ""), {"HUSHRING_ALGO", "fastest"}}) {
    Job("a").set(name, value).inThreads([name = name](Applicant& self) { EXPECT_REFUSED(Comm{self.config}, name); });
  }
  Job("a").withGpu().set("HUSHRING_ENGINE", "host").inThreads([](Applicant& self) {
    EXPECT_REFUSED(Comm{self.config}, "HUSHRING_ENGINE is host");
  });
}

TEST(BadArguments, OfACallAreNamedAndCountAsNoCall) {
  Job("ab").inThreads([](Comm& comm) {
    int data[8] = {};
    const uint64_t huge[] = {UINT64_MAX, 2};
    const auto sum = [&](const void* input, void* output, uint64_t count) {
      comm.allreduce(input, output, count, HUSHRING_INT32, HUSHRING_SUM);
    };
    if (comm.rank() == 1) {
      EXPECT_REFUSED(comm.send(data, 4, 2), "peer is 2");
      EXPECT_REFUSED(comm.irecv(data, 4, -1), "peer is -1");
      EXPECT_REFUSED(comm.isend(data, 4, 0, HUSHRING_LANES), "lane is 64");
      EXPECT_REFUSED(comm.recv(data, 4, 0, -1), "lane is -1");
      EXPECT_REFUSED(comm.recv(nullptr, 4, 0), "null");
      EXPECT_REFUSED(comm.send(data, (uint64_t{1} << 40) + 1, 0), "over the limit");
      EXPECT_REFUSED(comm.send(data, 4, 0, 0, reinterpret_cast<hushring_stream>(data)), "no device");
      EXPECT_REFUSED(sum(nullptr, data, 1), "null");
      EXPECT_REFUSED(sum(data, data + 1, 4), "overlap");
      EXPECT_REFUSED(sum(data, reinterpret_cast<char*>(data + 4) + 1, 1), "aligned");
      EXPECT_REFUSED(sum(data, data, uint64_t{1} << 62), "over the limit");
      EXPECT_REFUSED(comm.allreduce(data, data, 1, HUSHRING_FLOAT32, HUSHRING_XOR), "for integers");
      EXPECT_REFUSED(comm.allreduce(data, data, 1, static_cast<hushring_type>(10), HUSHRING_SUM), "no type 10");
      EXPECT_REFUSED(comm.broadcast(data, data, 1, HUSHRING_INT32, -1), "root is -1");
      EXPECT_REFUSED(comm.allgather(data, data, 2, HUSHRING_INT32), "overlap");
      EXPECT_REFUSED(comm.allgatherv(data, data, nullptr, HUSHRING_INT32), "`counts` is null");
      EXPECT_REFUSED(comm.reduceScatterv(data, data, huge, HUSHRING_INT8, HUSHRING_SUM), "over the limit");
      EXPECT_REFUSED(comm.setAlgorithm("fastest"), "fastest", "ml-ring");
      EXPECT_REFUSED(check(hushring_barrier(nullptr)), "`comm` is null");
      EXPECT_REFUSED(check(hushring_ibarrier(comm.get(), nullptr)), "`request` is null");
      EXPECT_REFUSED(check(hushring_wait(nullptr, nullptr)), "`request` is null");
      EXPECT_EQ(hushring_comm_destroy(nullptr), HUSHRING_SUCCESS);
      EXPECT_EQ(hushring_comm_rank(nullptr), -1);
    }
    EXPECT_EQ(run(comm, {.count = 5}), "");
  });
}

TEST(Requests, ThatAreRunningCannotBeStartedOrFreed) {
  Job job("ab");
  job.inThreads([&](Comm& comm) {
    int value = 1, done = -1;
    hushring_request *persistent = nullptr, *plain = nullptr;
    check(hushring_allreduce_init(comm.get(), &value, &value, 1, HUSHRING_INT32, HUSHRING_SUM, &persistent));
    if (comm.rank() == 1) job.await(1);
    check(hushring_start(persistent, nullptr));
    check(hushring_ibarrier(comm.get(), &plain));
    if (comm.rank() == 0) {
      check(hushring_test(&persistent, &done, nullptr));
      EXPECT_EQ(done, 0);
      EXPECT_REFUSED(check(hushring_start(persistent, nullptr)), "already running");
      EXPECT_REFUSED(check(hushring_start(plain, nullptr)), "not persistent");
      EXPECT_REFUSED(check(hushring_request_free(&plain)), "still running");
      job.arrive();
    }
    check(hushring_wait(&plain, nullptr));
    check(hushring_wait(&persistent, nullptr));
    EXPECT_TRUE(value == 2 && persistent && !plain);
    check(hushring_request_free(&persistent));
    check(hushring_test(&persistent, &done, nullptr));
    EXPECT_TRUE(done && !persistent);
  });
}

TEST(Requests, OutliveTheirCommunicator) {
  Job("ab").inThreads([](Applicant& self) {
    int value = 0;
    if (self.rank == 1) {
      Comm comm(self.config);
      comm.barrier();
      EXPECT_FAILURE(comm.barrier(), HUSHRING_ERROR_PEER, "destroyed with operations pending");
      return;
    }
    Request finished, pending, persistent;
    {
      Comm comm(self.config);
      persistent = comm.allreduceInit(&value, &value, 1, HUSHRING_INT32, HUSHRING_SUM);
      finished = comm.isend(&value, sizeof value, 0);
      comm.recv(&value, sizeof value, 0);
      pending = comm.irecv(&value, sizeof value, 1);
      comm.barrier();
      sleepFor(0.2);  // for rank 1 to leave the barrier
    }
    EXPECT_EQ(finished.wait(), sizeof value);
    EXPECT_REFUSED(pending.wait(), "destroyed with operations pending");
    EXPECT_REFUSED(persistent.start(), "has been destroyed");
  });
}

TEST(Processes, AForkedChildNeitherUsesNorSpoilsACommunicator) {
  Job("aab").inProcesses([](Comm& comm) {
    EXPECT_EQ(run(comm, {.count = 1000}), "");
    const pid_t child = fork();
    if (child == 0) {
      const bool refused = hushring_barrier(comm.get()) == HUSHRING_ERROR_USAGE;
      _exit(!refused || hushring_comm_abort(comm.get()) || hushring_comm_destroy(comm.get()));
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(run(comm, {.count = 1000}), "");
  });
}

TEST(Processes, MayExitWithOperationsPending) {
  Job job("aab");
  job.inProcesses([&](Comm& comm) {
    static int value;
    Request pending = comm.irecv(&value, sizeof value, (comm.rank() + 1) % 3);
    EXPECT_EQ(run(comm, {.count = 100'000}), "");
    job.arrive();
    job.await(3);
    std::exit(testing::Test::HasFailure());
  });
}

TEST(Processes, KeepNothingOfADestroyedCommunicator) {
  Job("aab").inProcesses([](Applicant& self) {
    const auto cycle = [&] {
      Comm comm(self.config);
      EXPECT_EQ(run(comm, {.count = 100'000}), "");
    };
    cycle();
    const size_t descriptors = entriesIn("/proc/self/fd");
    for (int i = 0; i < 5; ++i) cycle();
    EXPECT_EQ(entriesIn("/proc/self/fd"), descriptors);
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) EXPECT_EQ(line.find("memfd:hushring"), std::string::npos);
  });
}

// Memory and descriptors that have no name go with their last process.
TEST(Processes, HoldNothingThatWouldOutlastAKill) {
  Job job("aa");
  const fs::path home = job.folder() / "home";
  fs::create_directory(home);
  job.byAddress().set("HUSHRING_STATS_FILE", "").set("TMPDIR", home).set("HOME", home).set("XDG_RUNTIME_DIR", home);
  job.doom(1).inProcesses([&](Applicant& self) {
    fs::current_path(home);
    Comm comm(self.config);
    EXPECT_EQ(run(comm, {.count = 100'000}), "");
    job.arrive();
    if (self.rank == 1) {
      job.await(3);
      raise(SIGKILL);
    }
    int shared = 0;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      if (line.find(" rw-s ") == std::string::npos || line.ends_with("/dev/zero (deleted)")) continue;
      EXPECT_TRUE(line.find("/memfd:hushring-") != std::string::npos && line.ends_with("(deleted)")) << line;
      ++shared;
    }
    EXPECT_EQ(shared, 2);
    job.arrive();
    EXPECT_FAILURE(comm.barrier(), HUSHRING_ERROR_PEER, "rank 1");
  });
  EXPECT_EQ(entriesIn(home), 0);
  for (const fs::path& left : fs::directory_iterator("/dev/shm")) {
    EXPECT_EQ(left.string().find("hushring"), std::string::npos) << left;
  }
}

TEST(Processes, SurviveALimitOnFileSizes) {
  Job("a").inProcesses([](Applicant& self) {
    const rlimit limit{1 << 20, 1 << 20};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    EXPECT_FAILURE(Comm{self.config}, HUSHRING_ERROR_SYSTEM, "ulimit -f");
  });
}

// One thread that spun would use a hundred times the first bound.
TEST(Processes, UseNoCpuWhenIdleAndLittleWhenWaiting) {
  Job("aab").inProcesses([](Comm& comm) {
    EXPECT_EQ(run(comm, {.count = 100'000, .blocking = false}), "");
    sleepFor(0.2);
    double before = cpuSeconds();
    sleepFor(1);
    EXPECT_LT(cpuSeconds() - before, 0.01);
    before = cpuSeconds();
    if (comm.rank() == 0) sleepFor(2);
    comm.barrier();
    EXPECT_LT(cpuSeconds() - before, 0.3);
  });
}

}  // namespace
}  // namespace hushring::test
