// MPI's calls on requests. Those without any of ours go straight to MPI.
#include <algorithm>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "mpi/profiling/errors.h"
#include "mpi/profiling/requests.h"

namespace hushring::mpi {
namespace {

enum class Mode { kWait, kTest, kPeek };  // the last completes nothing

int giveEmptyStatus(MPI_Status* status) {
  MPI_Request none = MPI_REQUEST_NULL;
  return PMPI_Wait(&none, status);
}

// The requests of one call. While it lasts, ours are null in the program's array, so MPI passes over them.
class Batch {
 public:
  Batch(std::span<MPI_Request> handles, Mode mode) : handles_(handles), mode_(mode) {
    for (size_t i = 0; i < handles.size(); ++i) {
      if (Request* const request = Request::find(handles[i]))
        ours_.push_back({static_cast<int>(i), handles[i], request});
    }
    for (const Entry& entry : ours_) handles_[entry.index] = MPI_REQUEST_NULL;
  }
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch() {
    for (const Entry& entry : ours_) handles_[entry.index] = entry.handle;
  }

  // Each takes MPI's own form of the call, which with `waits` blocks.
  template <class Theirs>
  int all(int* flag, MPI_Status* statuses, Theirs theirs) {
    if (mode_ != Mode::kWait && !std::ranges::all_of(ours_, [](Entry& entry) { return entry.request->ended(false); })) {
      // MPICH advances some requests, such as MPI-IO's, only in a call that is given them. Beside one of our handles,
      // which stay pending, it completes none.
      handles_[ours_[0].index] = ours_[0].handle;
      return theirs(false);
    }
    // MPI's come first, since ours need no call to progress.
    int result = theirs(mode_ == Mode::kWait);
    if (!*flag || (result != MPI_SUCCESS && result != MPI_ERR_IN_STATUS)) return result;
    for (Entry& entry : ours_) entry.request->ended(true);
    for (Entry& entry : ours_) record(complete(entry), entry.index, handles_.size(), statuses, result);
    return result;
  }

  template <class Theirs>
  int any(int* index, int* flag, MPI_Status* status, Theirs theirs) {
    for (; anyActive(); std::this_thread::yield()) {
      const int result = theirs(false);
      if (result != MPI_SUCCESS || (*flag && *index != MPI_UNDEFINED)) return result;
      const auto over = std::ranges::find_if(ours_, isOver);
      *flag = over != ours_.end();
      *index = *flag ? over->index : MPI_UNDEFINED;
      if (*flag) return giveEmptyStatus(status), complete(*over);
      advanceMpi();
      if (mode_ != Mode::kWait) return MPI_SUCCESS;
    }
    return theirs(mode_ == Mode::kWait);
  }

  template <class Theirs>
  int some(int* count, int* indices, MPI_Status* statuses, Theirs theirs) {
    for (; anyActive(); std::this_thread::yield()) {
      int result = theirs(false);
      if (result != MPI_SUCCESS && result != MPI_ERR_IN_STATUS) return result;
      if (*count == MPI_UNDEFINED) *count = 0;
      for (Entry& entry : ours_) {
        if (!isOver(entry)) continue;
        const int place = (*count)++;
        indices[place] = entry.index;
        giveEmptyStatus(statuses == MPI_STATUSES_IGNORE ? MPI_STATUS_IGNORE : &statuses[place]);
        record(complete(entry), place, *count, statuses, result);
      }
      if (*count == 0) advanceMpi();
      if (*count > 0 || mode_ != Mode::kWait) return result;
    }
    return theirs(mode_ == Mode::kWait);
  }

 private:
  struct Entry {
    int index;
    MPI_Request handle;
    Request* request;
  };

  static bool isOver(const Entry& entry) { return entry.request->active() && entry.request->ended(false); }
  bool anyActive() const {
    return std::ranges::any_of(ours_, [](const Entry& entry) { return entry.request->active(); });
  }
  int complete(Entry& entry) const {
    return mode_ == Mode::kPeek ? MPI_SUCCESS : entry.request->complete(entry.handle);
  }

  // The statuses have their error fields set if, and only if, any request has failed.
  static void record(int code, int place, size_t filled, MPI_Status* statuses, int& result) {
    const bool first = code != MPI_SUCCESS && std::exchange(result, MPI_ERR_IN_STATUS) == MPI_SUCCESS;
    if (result == MPI_SUCCESS || statuses == MPI_STATUSES_IGNORE) return;
    for (size_t i = 0; first && i < filled; ++i) statuses[i].MPI_ERROR = MPI_SUCCESS;
    statuses[place].MPI_ERROR = code;
  }

  const std::span<MPI_Request> handles_;
  const Mode mode_;
  std::vector<Entry> ours_;
};

bool anyIsOurs(int count, const MPI_Request* handles) {
  return Request::anyExists() && handles && count > 0 && std::any_of(handles, handles + count, Request::find);
}

int completeOne(Request& request, MPI_Request& handle, Mode mode, int* flag, MPI_Status* status) {
  *flag = request.ended(mode == Mode::kWait);
  if (!*flag) return advanceMpi(), MPI_SUCCESS;
  giveEmptyStatus(status);
  return mode == Mode::kPeek ? MPI_SUCCESS : request.complete(handle);
}

template <class Body>
int withBatch(int count, MPI_Request* handles, Mode mode, Body body) {
  std::unique_ptr<Batch> batch;
  const int code = guarded(MPI_COMM_WORLD, [&] { batch = std::make_unique<Batch>(std::span(handles, count), mode); });
  return batch ? body(*batch) : code;
}

int completeAll(int count, MPI_Request* handles, Mode mode, int* flag, MPI_Status* statuses) {
  return withBatch(count, handles, mode, [&](Batch& batch) {
    return batch.all(flag, statuses, [&](bool waits) {
      return waits ? PMPI_Waitall(count, handles, statuses) : PMPI_Testall(count, handles, flag, statuses);
    });
  });
}

int completeAny(int count, MPI_Request* handles, Mode mode, int* index, int* flag, MPI_Status* status) {
  return withBatch(count, handles, mode, [&](Batch& batch) {
    return batch.any(index, flag, status, [&](bool waits) {
      return waits ? PMPI_Waitany(count, handles, index, status) : PMPI_Testany(count, handles, index, flag, status);
    });
  });
}

int completeSome(int count, MPI_Request* handles, Mode mode, int* ended, int* indices, MPI_Status* statuses) {
  return withBatch(count, handles, mode, [&](Batch& batch) {
    return batch.some(ended, indices, statuses, [&](bool waits) {
      return (waits ? PMPI_Waitsome : PMPI_Testsome)(count, handles, ended, indices, statuses);
    });
  });
}

// For the calls whose array is constant.
template <class Body>
int withCopy(int count, const MPI_Request* handles, Body body) {
  std::vector<MPI_Request> copy;
  const int code = guarded(MPI_COMM_WORLD, [&] { copy.assign(handles, handles + count); });
  if (code != MPI_SUCCESS) return code;
  return withBatch(count, copy.data(), Mode::kPeek, [&](Batch& batch) { return body(batch, copy.data()); });
}

Request* oursAt(const MPI_Request* handle) { return handle ? Request::find(*handle) : nullptr; }

}  // namespace
}  // namespace hushring::mpi

using namespace hushring::mpi;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each MPI has its own names
int MPI_Wait(MPI_Request* handle, MPI_Status* status) {
  Request* const ours = oursAt(handle);
  int flag = 0;
  return ours ? completeOne(*ours, *handle, Mode::kWait, &flag, status) : PMPI_Wait(handle, status);
}

int MPI_Test(MPI_Request* handle, int* flag, MPI_Status* status) {
  Request* const ours = oursAt(handle);
  return ours ? completeOne(*ours, *handle, Mode::kTest, flag, status) : PMPI_Test(handle, flag, status);
}

int MPI_Request_get_status(MPI_Request handle, int* flag, MPI_Status* status) {
  Request* const ours = Request::find(handle);
  return ours ? completeOne(*ours, handle, Mode::kPeek, flag, status) : PMPI_Request_get_status(handle, flag, status);
}

int MPI_Waitall(int count, MPI_Request handles[], MPI_Status* statuses) {
  if (!anyIsOurs(count, handles)) return PMPI_Waitall(count, handles, statuses);
  int flag = 1;
  return completeAll(count, handles, Mode::kWait, &flag, statuses);
}

int MPI_Testall(int count, MPI_Request handles[], int* flag, MPI_Status statuses[]) {
  if (!anyIsOurs(count, handles)) return PMPI_Testall(count, handles, flag, statuses);
  return completeAll(count, handles, Mode::kTest, flag, statuses);
}

int MPI_Waitany(int count, MPI_Request handles[], int* index, MPI_Status* status) {
  if (!anyIsOurs(count, handles)) return PMPI_Waitany(count, handles, index, status);
  int flag = 0;
  return completeAny(count, handles, Mode::kWait, index, &flag, status);
}

int MPI_Testany(int count, MPI_Request handles[], int* index, int* flag, MPI_Status* status) {
  if (!anyIsOurs(count, handles)) return PMPI_Testany(count, handles, index, flag, status);
  return completeAny(count, handles, Mode::kTest, index, flag, status);
}

int MPI_Waitsome(int count, MPI_Request handles[], int* ended, int indices[], MPI_Status statuses[]) {
  if (!anyIsOurs(count, handles)) return PMPI_Waitsome(count, handles, ended, indices, statuses);
  return completeSome(count, handles, Mode::kWait, ended, indices, statuses);
}

int MPI_Testsome(int count, MPI_Request handles[], int* ended, int indices[], MPI_Status statuses[]) {
  if (!anyIsOurs(count, handles)) return PMPI_Testsome(count, handles, ended, indices, statuses);
  return completeSome(count, handles, Mode::kTest, ended, indices, statuses);
}

#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
int MPI_Request_get_status_all(int count, const MPI_Request handles[], int* flag, MPI_Status* statuses) {
  if (!anyIsOurs(count, handles)) return PMPI_Request_get_status_all(count, handles, flag, statuses);
  return withCopy(count, handles, [&](Batch& batch, MPI_Request* copy) {
    return batch.all(flag, statuses, [&](bool) { return PMPI_Request_get_status_all(count, copy, flag, statuses); });
  });
}

int MPI_Request_get_status_any(int count, const MPI_Request handles[], int* index, int* flag, MPI_Status* status) {
  if (!anyIsOurs(count, handles)) return PMPI_Request_get_status_any(count, handles, index, flag, status);
  return withCopy(count, handles, [&](Batch& batch, MPI_Request* copy) {
    return batch.any(index, flag, status,
                     [&](bool) { return PMPI_Request_get_status_any(count, copy, index, flag, status); });
  });
}

int MPI_Request_get_status_some(int count, const MPI_Request handles[], int* ended, int indices[],
                                MPI_Status* statuses) {
  if (!anyIsOurs(count, handles)) return PMPI_Request_get_status_some(count, handles, ended, indices, statuses);
  return withCopy(count, handles, [&](Batch& batch, MPI_Request* copy) {
    return batch.some(ended, indices, statuses,
                      [&](bool) { return PMPI_Request_get_status_some(count, copy, ended, indices, statuses); });
  });
}
#endif

int MPI_Start(MPI_Request* handle) {
  Request* const ours = oursAt(handle);
  return ours ? ours->start() : PMPI_Start(handle);
}

int MPI_Startall(int count, MPI_Request handles[]) {
  if (!anyIsOurs(count, handles)) return PMPI_Startall(count, handles);
  int code = MPI_SUCCESS;
  for (int i = 0; i < count && code == MPI_SUCCESS; ++i) code = MPI_Start(&handles[i]);
  return code;
}

int MPI_Request_free(MPI_Request* handle) {
  Request* const ours = oursAt(handle);
  return ours ? ours->free(*handle) : PMPI_Request_free(handle);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
