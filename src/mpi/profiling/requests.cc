#include "mpi/profiling/requests.h"

#include <map>
#include <mutex>
#include <utility>

#include "mpi/profiling/errors.h"

namespace hushring::mpi {
namespace {

struct Table {
  std::mutex mutex;
  std::map<MPI_Request, std::unique_ptr<Request>> requests;
};

Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

std::atomic<size_t> existing;

}  // namespace

MPI_Request Request::create(std::shared_ptr<Communicator> communicator, std::shared_ptr<Team> team, const Call& call,
                            bool persistent) {
  MPI_Request handle = pendingRequest();
  auto made = std::make_unique<Request>(std::move(communicator), std::move(team), call, persistent);
  Request& request = *made;
  {
    const std::lock_guard lock(table().mutex);
    table().requests[handle] = std::move(made);
    ++existing;
  }
  if (persistent) return handle;
  try {
    request.reduction_.start();
  } catch (...) {
    request.free(handle);
    throw;
  }
  request.state_ = State::kRunning;
  return handle;
}

bool Request::anyExists() { return existing > 0; }

Request* Request::find(MPI_Request handle) {
  if (!anyExists()) return nullptr;
  const std::lock_guard lock(table().mutex);
  const auto entry = table().requests.find(handle);
  return entry == table().requests.end() ? nullptr : entry->second.get();
}

bool Request::ended(bool waits) noexcept {
  if (state_ != State::kRunning) return true;
  try {
    if (!reduction_.advance(waits)) return false;
  } catch (...) {
    failure_ = std::current_exception();
  }
  state_ = State::kEnded;
  return true;
}

int Request::start() {
  if (active()) return misuse();
  return guarded(communicator_->handle(), [&] {
    reduction_.team().orAbort([&] { reduction_.start(); });
    state_ = State::kRunning;
  });
}

int Request::complete(MPI_Request& handle) {
  const std::exception_ptr failure = std::exchange(failure_, nullptr);
  MPI_Comm comm = communicator_->handle();
  state_ = State::kInactive;
  const int freed = persistent_ ? MPI_SUCCESS : free(handle);
  return failure ? report(comm, failure) : freed;
}

int Request::free(MPI_Request& handle) {
  if (active()) return misuse();  // the standard forbids it for a collective
  std::unique_lock lock(table().mutex);
  const auto entry = table().requests.extract(handle);  // before MPI can give the handle to another thread
  --existing;
  lock.unlock();
  const int code = PMPI_Grequest_complete(handle);
  return code == MPI_SUCCESS ? PMPI_Request_free(&handle) : code;
}

int Request::misuse() const {
  PMPI_Comm_call_errhandler(communicator_->handle(), MPI_ERR_REQUEST);
  return MPI_ERR_REQUEST;
}

}  // namespace hushring::mpi
