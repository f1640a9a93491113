#include "mpi/profiling/joining.h"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/thread.h"
#include "mpi/profiling/errors.h"

namespace hushring::mpi {
namespace {

// The longest that a rank with nothing to say holds up a round.
constexpr auto kLongestPause = std::chrono::milliseconds(5);

// A store of which every rank has a copy. The creation blocks, so it runs on a thread of its own. The caller's thread,
// the only one that may call MPI, meanwhile spreads new entries in rounds.
class Joining {
 public:
  explicit Joining(MPI_Comm comm) : comm_(comm) {
    checkMpi(PMPI_Comm_rank(comm, &rank_));
    checkMpi(PMPI_Comm_size(comm, &size_));
  }
  Joining(const Joining&) = delete;
  Joining& operator=(const Joining&) = delete;
  ~Joining() {
    update([&] { abandoned_ = true; });
    if (thread_.joinable()) thread_.join();
  }

  Handle run(int64_t creation, int device) {
    try {
      thread_ = startThread("hushring-join", [=, this] { create(creation, device); });
    } catch (const std::exception& error) {
      cause_ = error.what();
      state_ = kFailed;
    }
    while (round()) continue;
    if (firstToFail_ == rank_)
      logWarning("MPI is sealed, but a communicator could not be made for its reductions: ", cause_);
    return firstToFail_ ? Handle(nullptr, hushring_comm_destroy) : std::move(handle_);
  }

 private:
  enum State { kRunning, kJoined, kFailed };
  struct Report {
    int state, bytes;
  };

  template <class Change>
  void update(Change change) {
    const std::lock_guard lock(mutex_);
    change();
    changed_.notify_all();
  }

  void create(int64_t creation, int device) {
    const hushring_store store = {this, set, get};
    hushring_config config = HUSHRING_CONFIG_INIT;
    config.rank = rank_;
    config.size = size_;
    config.device = device;
    config.name = "mpi";
    config.creation = creation;
    config.store = &store;
    hushring_comm* created = nullptr;
    hushring_comm_create(&config, &created);
    update([&] {
      handle_.reset(created);
      state_ = created ? kJoined : kFailed;
      if (!created) cause_ = hushring_last_error();
    });
  }

  // An entry travels as its key and its value's length, each ended by a zero, and then the value.
  static int set(void* context, const char* key, const void* value, size_t bytes) {
    auto& self = *static_cast<Joining*>(context);
    const std::string_view text(static_cast<const char*>(value), bytes);
    self.update([&] { self.outgoing_ += concat(key, '\0', bytes, '\0', text); });
    return 0;
  }

  static int get(void* context, const char* key, void* value, size_t bytes, int milliseconds) {
    auto& self = *static_cast<Joining*>(context);
    std::unique_lock lock(self.mutex_);
    self.awaited_ = key;
    self.changed_.notify_all();
    self.changed_.wait_for(lock, std::chrono::milliseconds(milliseconds),
                           [&] { return self.abandoned_ || self.entries_.contains(key); });
    const auto entry = self.entries_.find(key);
    if (entry == self.entries_.end()) return self.abandoned_ ? -1 : 1;
    return entry->second.copy(static_cast<char*>(value), bytes) == bytes ? 0 : -1;
  }

  // Returns whether any rank is still at work.
  bool round() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kLongestPause, [&] {
      return state_ != kRunning || !outgoing_.empty() || (awaited_ && !entries_.contains(*awaited_));
    });
    const std::string ours = std::exchange(outgoing_, {});
    const Report own = {state_, static_cast<int>(ours.size())};
    lock.unlock();

    std::vector<Report> reports(size_);
    checkMpi(PMPI_Allgather(&own, 2, MPI_INT, reports.data(), 2, MPI_INT, comm_));
    std::vector<int> counts, offsets;
    int total = 0;
    for (int rank = 0; rank < size_; ++rank) {
      counts.push_back(reports[rank].bytes);
      offsets.push_back(std::exchange(total, total + reports[rank].bytes));
      if (!firstToFail_ && reports[rank].state == kFailed) firstToFail_ = rank;
    }
    std::string all(total, '\0');
    if (total > 0) {
      checkMpi(PMPI_Allgatherv(ours.data(), own.bytes, MPI_BYTE, all.data(), counts.data(), offsets.data(), MPI_BYTE,
                               comm_));
    }
    update([&] {
      abandoned_ = firstToFail_.has_value();
      learn(all);
    });
    return std::ranges::count(reports, kRunning, &Report::state) > 0;
  }

  void learn(std::string_view rest) {
    const auto take = [&](size_t bytes, size_t gap) {
      const std::string_view part = rest.substr(0, bytes);
      rest = rest.substr(part.size() + gap);
      return part;
    };
    while (!rest.empty()) {
      std::string& value = entries_[std::string(take(rest.find('\0'), 1))];
      value = take(parseCount(take(rest.find('\0'), 1)).value_or(0), 0);
    }
  }

  const MPI_Comm comm_;  // NOLINT(misc-misplaced-const): a handle, which some MPIs make a pointer
  int rank_ = 0, size_ = 0;
  std::optional<int> firstToFail_;
  std::thread thread_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> entries_;
  std::string outgoing_, cause_;
  std::optional<std::string> awaited_;  // the key of the last `get`
  State state_ = kRunning;
  bool abandoned_ = false;
  Handle handle_{nullptr, hushring_comm_destroy};
};

}  // namespace

Handle join(MPI_Comm comm, int64_t creation, int device) { return Joining(comm).run(creation, device); }

}  // namespace hushring::mpi
