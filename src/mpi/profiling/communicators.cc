#include "mpi/profiling/communicators.h"

#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <random>
#include <thread>

#include "base/awake_timer.h"
#include "base/error.h"
#include "base/settings.h"
#include "mpi/profiling/errors.h"

namespace hushring::mpi {
namespace {

using namespace std::chrono_literals;

// Each team has a thread and connections, and takes milliseconds to make. Programs make communicators by the thousand.
constexpr int kMostTeams = 32, kMostUnusedTeams = 16;
constexpr uint64_t kMostCallsBetweenReviews = 1024;
// A call of MPI's progress engine is a good part of a small reduction's time.
constexpr auto kShortWait = 200us, kLongestNeglect = 1000us;

struct State {
  std::mutex mutex;
  std::map<MPI_Comm, std::shared_ptr<Communicator>> known;
  int keyval = MPI_KEYVAL_INVALID;
  MPI_Request endless = MPI_REQUEST_NULL;
  MPI_Group world = MPI_GROUP_NULL;
  std::atomic<bool> running = false, joiningFails = false, gpusFail = false;
  std::atomic<int> teams = 0, unusedTeams = 0;  // the second counts freed ones too
};

State& state() {
  static auto* const instance = new State;
  return *instance;
}

thread_local std::chrono::steady_clock::time_point waitingSince, lastAdvance;

// It never sleeps, as MPI's own waits do not: each call may move only a few kilobytes of MPI's.
void whileWaiting(void*) {
  const auto now = std::chrono::steady_clock::now();
  if (now - waitingSince > kShortWait || now - lastAdvance > kLongestNeglect) {
    lastAdvance = now;
    advanceMpi();
  }
  std::this_thread::yield();
}

// The communicators that this thread is freeing. A callback may free another.
class Freeing {
 public:
  explicit Freeing(MPI_Comm comm) : comm_(comm), outer_(std::exchange(innermost, this)) {}
  Freeing(const Freeing&) = delete;
  Freeing& operator=(const Freeing&) = delete;
  ~Freeing() { innermost = outer_; }

  static bool includes(MPI_Comm comm) {
    const Freeing* each = innermost;
    while (each && each->comm_ != comm) each = each->outer_;
    return each;
  }

 private:
  static inline thread_local const Freeing* innermost = nullptr;

  MPI_Comm comm_;
  const Freeing* const outer_;
};

int forget(MPI_Comm comm, int, void*, void*) {
  std::unique_lock lock(state().mutex);
  const auto entry = state().known.extract(comm);
  lock.unlock();
  if (entry && entry.mapped()) entry.mapped()->noteFreed();
  return MPI_SUCCESS;
}

bool liesWithinWorld(MPI_Comm comm) {
  MPI_Group members = MPI_GROUP_NULL, others = MPI_GROUP_NULL;
  int count = 0;
  checkMpi(PMPI_Comm_group(comm, &members));
  checkMpi(PMPI_Group_difference(members, state().world, &others));
  checkMpi(PMPI_Group_size(others, &count));
  if (others != MPI_GROUP_EMPTY) checkMpi(PMPI_Group_free(&others));
  checkMpi(PMPI_Group_free(&members));
  return count == 0;
}

// A rank without this library would take our votes for the program's own collectives.
void requireOnEveryRank() {
  MPI_Request request = MPI_REQUEST_NULL;
  checkMpi(PMPI_Ibarrier(MPI_COMM_WORLD, &request));
  AwakeTimer limit(settings().timeout);
  for (int done = 0; checkMpi(PMPI_Test(&request, &done, MPI_STATUS_IGNORE)), !done; std::this_thread::yield()) {
    if (!limit.expired()) continue;
    throw Error(Error::kUsage, "not every rank has started Hushring's MPI library within HUSHRING_TIMEOUT. All need ",
                "`hushring run --mpi`, the same HUSHRING_MPI, and an installation that was built for this MPI");
  }
}

}  // namespace

Team::Team(Handle joined, int gpu)
    : handle(std::move(joined)),
      device(gpu),
      rank(hushring_comm_rank(handle.get())),
      size(hushring_comm_size(handle.get())) {
  check(hushring_comm_set_wait_hook(handle.get(), whileWaiting, nullptr));
  ++state().teams;
}

Team::~Team() { --state().teams; }

std::shared_ptr<Communicator> Communicator::of(MPI_Comm comm) {
  State& shared = state();
  if (comm == MPI_COMM_NULL || !shared.running || Freeing::includes(comm)) return nullptr;
  {
    const std::lock_guard lock(shared.mutex);
    if (const auto entry = shared.known.find(comm); entry != shared.known.end()) return entry->second;
  }
  int inter = 0, size = 0;
  checkMpi(PMPI_Comm_test_inter(comm, &inter));
  checkMpi(PMPI_Comm_size(comm, &size));
  const auto made = !inter && liesWithinWorld(comm) ? std::make_shared<Communicator>(comm, size) : nullptr;
  checkMpi(PMPI_Comm_set_attr(comm, shared.keyval, nullptr));
  const std::lock_guard lock(shared.mutex);
  return shared.known[comm] = made;
}

int Communicator::free(MPI_Comm* comm, int (*theirs)(MPI_Comm*)) {
  const Freeing freeing(comm ? *comm : MPI_COMM_NULL);
  return theirs(comm);
}

void Communicator::prepare() {
  if (size_ == 1) return;
  team_ = vote(state().unusedTeams < kMostUnusedTeams, true, kHost);
  unused_ = team_ != nullptr;
  state().unusedTeams += unused_;
}

void Communicator::noteUse(int device) {
  if (std::exchange(unused_, false)) --state().unusedTeams;
  if (firstDevice_ == kHost) firstDevice_ = device;
}

// A team's GPU is fixed when it is made, which is mostly before the program has chosen one. So it is made again once
// any rank has seen a buffer on a GPU. Until then such buffers are copied through the host.
void Communicator::review() {
  const bool lacksGpu = team_ && team_->device == kHost && firstDevice_ != kHost && !state().gpusFail;
  if (auto made = vote(true, !team_ || lacksGpu, firstDevice_)) team_ = std::move(made);
}

std::shared_ptr<Team> Communicator::forBlocking(int device) {
  if (size_ == 1) return forNonBlocking(device);
  noteUse(device);
  ++blockingCalls_;
  if (std::has_single_bit(blockingCalls_) || blockingCalls_ % kMostCallsBetweenReviews == 0) review();
  waitingSince = std::chrono::steady_clock::now();
  return team_;
}

std::shared_ptr<Team> Communicator::forNonBlocking(int device) {
  noteUse(device);
  if (size_ > 1) return team_;
  // A rank that is alone only copies, and waits for nobody.
  if (device == kHost) return nullptr;
  if (!team_) review();
  return team_;
}

std::shared_ptr<Team> Communicator::forPersistent(int device) {
  return size_ == 1 ? forNonBlocking(device) : vote(true, true, device);
}

// Makes a team if every rank is willing and any wants one.
std::shared_ptr<Team> Communicator::vote(bool willing, bool wanted, int device) {
  State& shared = state();
  if (shared.gpusFail) device = kHost;
  const auto random = [] {
    std::random_device source;
    return std::uniform_int_distribution<int64_t>()(source);
  };
  std::array<int64_t, 4> votes = {!willing || shared.joiningFails || shared.teams >= kMostTeams, wanted,
                                  device != kHost, wanted ? random() : 0};
  checkMpi(PMPI_Allreduce(MPI_IN_PLACE, votes.data(), votes.size(), MPI_INT64_T, MPI_MAX, comm_));
  const auto [anyRefuses, anyWants, anyHasGpu, creation] = votes;
  if (anyRefuses || !anyWants) return nullptr;
  if (Handle joined = join(comm_, creation, device)) return std::make_shared<Team>(std::move(joined), device);
  // Another attempt could cost another time-out.
  (anyHasGpu ? shared.gpusFail : shared.joiningFails) = true;
  return anyHasGpu ? vote(true, true, kHost) : nullptr;
}

void startCommunicators() {
  State& shared = state();
  if (shared.running) return;
  requireOnEveryRank();
  shared.gpusFail = settings().engine == EngineChoice::kHost;
  checkMpi(PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, forget, &shared.keyval, nullptr));
  shared.endless = pendingRequest();
  checkMpi(PMPI_Comm_group(MPI_COMM_WORLD, &shared.world));
  shared.running = true;
  Communicator::of(MPI_COMM_WORLD)->prepare();
}

void endCommunicators() {
  state().running = false;
  const std::lock_guard lock(state().mutex);
  state().known.clear();
}

MPI_Request pendingRequest() {
  MPI_Request handle = MPI_REQUEST_NULL;
  checkMpi(PMPI_Grequest_start([](void*, MPI_Status*) { return MPI_SUCCESS; }, [](void*) { return MPI_SUCCESS; },
                               [](void*, int) { return MPI_SUCCESS; }, nullptr, &handle));
  return handle;
}

// Not by MPI_Iprobe on a communicator of one rank, for which MPICH leaves the network alone.
void advanceMpi() noexcept {
  int done = 0;
  PMPI_Request_get_status(state().endless, &done, MPI_STATUS_IGNORE);
}

}  // namespace hushring::mpi
