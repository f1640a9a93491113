// A job of several ranks, run in forked children. The library reads its settings once in a process, so the test's own
// process never calls it.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <functional>
#include <hushring/hushring.hpp>
#include <string>
#include <vector>

namespace hushring::test {

// A rank that has not joined yet.
struct Applicant {
  int rank;
  hushring_config config;
};

class Job {
 public:
  static constexpr int kAll = -1;
  // In seconds, for tests that wait it out. Ranks on a busy machine must still meet within it.
  static constexpr int kShortTimeout = 3;

  // A letter for each rank names its host: "aabb" is two nodes of two. They meet in a store of files.
  explicit Job(std::string hosts);
  Job(const Job&) = delete;
  ~Job();

  int size() const { return static_cast<int>(hosts_.size()); }
  const std::filesystem::path& folder() const { return folder_; }

  // A variable. One for a single rank needs inProcesses.
  Job& set(const std::string& name, const std::string& value, int rank = kAll);
  Job& withShortTimeout() { return set("HUSHRING_TIMEOUT", std::to_string(kShortTimeout)); }
  Job& byAddress();
  Job& withGpu();
  // This rank's process is expected to die or stop, and is killed once the others have ended.
  Job& doom(int rank);
  // The path of a key of that name, the same at every call.
  std::string key(const std::string& name) const;

  void inThreads(const std::function<void(Applicant&)>& body);
  void inThreads(const std::function<void(Comm&)>& body);
  void inProcesses(const std::function<void(Applicant&)>& body);
  void inProcesses(const std::function<void(Comm&)>& body);

  // Ranks signal each other outside the library. `await` returns once there have been that many arrivals.
  void arrive(int point = 0);
  void await(int arrivals, int point = 0);
  // A number that a rank leaves for the others, or for the test.
  std::atomic<uint64_t>& note(int rank);

 private:
  struct Shared;
  struct Variable {
    std::string name, value;
    int rank;
  };

  void play(int rank, const std::function<void(Applicant&)>& body);
  void fork(int processes, const std::function<void(int)>& body);

  const std::string hosts_;
  std::filesystem::path folder_;
  std::string address_;
  std::vector<Variable> variables_;
  int device_ = -1, doomed_ = -1;
  Shared* shared_;
};

// `hushring aggregate` on loopback, for as long as this lives. Clients wait for it to come up.
class Aggregator {
 public:
  Aggregator();
  Aggregator(const Aggregator&) = delete;
  ~Aggregator();

  const std::string& address() const { return address_; }

 private:
  std::string address_;
  pid_t process_;
};

// From HUSHRING_STATS_FILE, for this process up to now.
uint64_t counter(const std::string& name);
// A line of /proc/self/status, such as VmHWM, without its unit.
uint64_t processStatus(const std::string& name);

void sleepFor(double seconds);

// Whether the call throws a Failure with that status, whose message holds every one of the phrases.
testing::AssertionResult fails(hushring_status status, const std::vector<std::string>& phrases,
                               const std::function<void()>& call);

}  // namespace hushring::test

// EXPECT_FAILURE(comm.barrier(), HUSHRING_ERROR_PEER, "rank 1", "died")
#define EXPECT_FAILURE(call, status, ...) EXPECT_TRUE(hushring::test::fails(status, {__VA_ARGS__}, [&] { call; }))
