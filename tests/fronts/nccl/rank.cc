// nccl_rank FOLDER RANK RANKS DEVICE STEP...: one rank of a job on real NCCL. Every rank runs the same steps.
// With DEVICE as a list, such as 0,1, the process is that many ranks from RANK on. They take turns until the first
// `create`, and then have a thread each.
//
//   bootstrap                   makes NCCL choose the interface of its own sockets now
//   create, destroy             a communicator of all ranks, whose id goes through FOLDER
//   alone                       creates and destroys a communicator of this rank alone
//   stack, stack:BYTES          prints the GPU's stack limit, or sets it
//   misfire                     a communicator of this rank alone, whose creation must fail, and which is aborted
//   split:COLORS, share:COLORS  a child in reverse rank order, with its own resources or its parent's; a digit a rank
//   register                    ncclCommRegister for both buffers, until the communicator is destroyed
//   set:NAME=VALUE              a variable for later communicators
//   mark:LABEL                  prints the label, and keeps a copy of the counters under it
//   OPERATION:BYTES             see operations.h; on the newest communicator
//
// The status is 0 if every result is exact, 3 after an error from NCCL, and 1 otherwise.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <filesystem>
#include <fstream>
#include <future>
#include <span>
#include <thread>

#include "base/text.h"
#include "fronts/nccl/operations.h"

namespace hushring::test {
namespace {

namespace fs = std::filesystem;

class Rank {
 public:
  Rank(fs::path folder, int rank, int ranks) : folder_(std::move(folder)), rank_(rank), ranks_(ranks) {}

  void step(const std::string& text) {
    const size_t colon = text.find(':');
    const std::string verb = text.substr(0, colon), argument = colon == std::string::npos ? "" : text.substr(colon + 1);
    if (verb == "bootstrap") return static_cast<void>(newId());
    if (verb == "create") return create();
    if (verb == "alone") return alone();
    if (verb == "stack") return stack(argument);
    if (verb == "misfire") return misfire();
    if (verb == "destroy") return destroy();
    if (verb == "split" || verb == "share") return split(argument, verb == "share");
    if (verb == "register") return registerBuffers();
    if (verb == "set") return set(argument);
    if (verb == "mark") return mark(argument);
    const auto bytes = parseSize(argument);
    if (!bytes) throw std::invalid_argument("bad step " + text);
    operations_.runAndCheck(verb, *bytes, newest().comm);
  }

  // As an application does after an error: it releases the kernels that wait for a peer.
  void abort() {
    for (; !open_.empty(); open_.pop_back()) ncclCommAbort(open_.back().comm);
  }

 private:
  struct Communicator {
    ncclComm_t comm = nullptr;
    std::vector<void*> registrations;
  };

  Communicator& newest() { return open_.at(open_.size() - 1); }

  static ncclUniqueId newId() {
    ncclUniqueId id;
    check(ncclGetUniqueId(&id));
    return id;
  }

  ncclUniqueId shareId() {
    const fs::path file = folder_ / concat("id", created_++), draft = folder_ / "draft";
    ncclUniqueId id;
    if (rank_ == 0) {
      id = newId();
      std::ofstream(draft, std::ios::binary).write(id.internal, sizeof id);
      fs::rename(draft, file);
    }
    while (!std::ifstream(file, std::ios::binary).read(id.internal, sizeof id)) std::this_thread::sleep_for(kPause);
    return id;
  }

  void create() {
    ncclComm_t comm = nullptr;
    check(ncclCommInitRank(&comm, ranks_, shareId(), rank_));
    open_.push_back({comm});
  }

  static void alone() {
    ncclComm_t comm = nullptr;
    check(ncclCommInitRank(&comm, 1, newId(), 0));
    check(ncclCommDestroy(comm));
  }

  static void stack(const std::string& bytes) {
    if (!bytes.empty()) return check(cudaDeviceSetLimit(cudaLimitStackSize, std::stoul(bytes)));
    size_t limit = 0;
    check(cudaDeviceGetLimit(&limit, cudaLimitStackSize));
    std::printf("the stack limit is %zu\n", limit);
  }

  // Only a non-blocking creation hands out the communicator that failed.
  static void misfire() {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    ncclResult_t state = ncclCommInitRankConfig(&comm, 1, newId(), 0, &config);
    for (; state == ncclInProgress; std::this_thread::sleep_for(kPause)) check(ncclCommGetAsyncError(comm, &state));
    if (state == ncclSuccess) throw std::runtime_error("it was created");
    ncclCommAbort(comm);
  }

  void split(const std::string& colors, bool share) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.splitShare = share;
    ncclComm_t child = nullptr;
    check(ncclCommSplit(newest().comm, colors.at(rank_), ranks_ - rank_, &child, &config));
    open_.push_back({child});
  }

  void destroy() {
    const Communicator last = newest();
    open_.pop_back();
    for (void* registration : last.registrations) check(ncclCommDeregister(last.comm, registration));
    check(ncclCommDestroy(last.comm));
  }

  void registerBuffers() {
    for (void* buffer : operations_.buffers()) {
      check(ncclCommRegister(newest().comm, buffer, kBufferBytes, &newest().registrations.emplace_back()));
    }
  }

  static void set(const std::string& assignment) {
    const size_t equals = assignment.find('=');
    setenv(assignment.substr(0, equals).c_str(), assignment.substr(equals + 1).c_str(), 1);
  }

  // The plugin writes its counters when a communicator closes.
  static void mark(const std::string& label) {
    std::printf("mark %s\n", label.c_str());
    const char* const stats = std::getenv("HUSHRING_STATS_FILE");
    if (stats && fs::exists(stats)) fs::copy_file(stats, concat(stats, '.', label));
  }

  const fs::path folder_;
  const int rank_, ranks_;
  int created_ = 0;
  std::vector<Communicator> open_;
  Operations operations_;
};

int runSteps(Rank& rank, int device, std::span<const std::string> steps, bool reports) {
  for (const std::string& step : steps) {
    try {
      check(cudaSetDevice(device));
      rank.step(step);
      if (reports) std::printf("passed %s\n", step.c_str());
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s\n", step.c_str(), error.what());
      rank.abort();
      return dynamic_cast<const NcclError*>(&error) ? 3 : 1;
    }
  }
  return 0;
}

int runRanks(const std::vector<std::string>& words) {
  std::vector<int> devices;
  std::deque<Rank> ranks;
  for (const std::string_view device : hushring::split(words.at(3), ',')) {
    check(cudaSetDevice(devices.emplace_back(std::stoi(std::string(device)))));
    ranks.emplace_back(words[0], std::stoi(words[1]) + static_cast<int>(ranks.size()), std::stoi(words[2]));
  }
  const auto steps = words.begin() + 4, created = std::find(steps, words.end(), "create");
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (const int status = runSteps(ranks[i], devices[i], {steps, created}, i == 0)) return status;
  }
  const auto finish = [&](size_t i) { return runSteps(ranks[i], devices[i], {created, words.end()}, i == 0); };
  std::vector<std::future<int>> others;
  for (size_t i = 1; i < ranks.size(); ++i) others.push_back(std::async(std::launch::async, finish, i));
  int status = finish(0);
  for (std::future<int>& other : others) status = std::max(status, other.get());
  return status;
}

}  // namespace
}  // namespace hushring::test

int main(int argc, char** argv) {
  setlinebuf(stdout);
  try {
    return hushring::test::runRanks({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::printf("FAILED to start: %s\n", error.what());
    return 1;
  }
}
