// MPI's rules for requests, progress, threads and errors.
#include <algorithm>
#include <array>
#include <functional>
#include <stdexcept>
#include <string>
#include <thread>

#include "rank.h"

namespace {

constexpr int kSlots = 5, kTag = 17;
using Requests = std::array<MPI_Request, kSlots>;
using Statuses = std::array<MPI_Status, kSlots>;
// Makes one call, and returns the indices that it has completed, each with its status at that index.
using Form = std::function<std::vector<int>(Requests&, Statuses&)>;

bool isEmpty(const MPI_Status& status) {
  int count = -1, cancelled = 1;
  MPI_Get_count(&status, MPI_INT, &count);
  MPI_Test_cancelled(&status, &cancelled);
  return status.MPI_SOURCE == MPI_ANY_SOURCE && status.MPI_TAG == MPI_ANY_TAG && count == 0 && !cancelled;
}

Form all(bool waits) {
  return [=](Requests& requests, Statuses& statuses) {
    int flag = 1;
    const Requests before = requests;
    if (waits) MPI_Waitall(kSlots, requests.data(), statuses.data());
    if (!waits) MPI_Testall(kSlots, requests.data(), &flag, statuses.data());
    REQUIRE(flag || requests == before);
    return flag ? std::vector{0, 1, 3, 4} : std::vector<int>();
  };
}

Form any(bool waits) {
  return [=](Requests& requests, Statuses& statuses) {
    int flag = 1, index = -1;
    MPI_Status status;
    if (waits) MPI_Waitany(kSlots, requests.data(), &index, &status);
    if (!waits) MPI_Testany(kSlots, requests.data(), &index, &flag, &status);
    REQUIRE(flag == (index != MPI_UNDEFINED));
    if (flag) statuses.at(index) = status;
    return flag ? std::vector{index} : std::vector<int>();
  };
}

Form some(bool waits) {
  return [=](Requests& requests, Statuses& statuses) {
    int count = 0;
    std::vector<int> indices(kSlots);
    Statuses packed;
    (waits ? MPI_Waitsome : MPI_Testsome)(kSlots, requests.data(), &count, indices.data(), packed.data());
    REQUIRE(count >= waits);
    indices.resize(count);
    for (int i = 0; i < count; ++i) statuses.at(indices[i]) = packed.at(i);
    return indices;
  };
}

void requireNoneActive(Requests& requests) {
  int index = 0, flag = 0, count = 0, indices[kSlots];
  MPI_Status status;
  MPI_Waitany(kSlots, requests.data(), &index, &status);
  REQUIRE(index == MPI_UNDEFINED && isEmpty(status));
  MPI_Testany(kSlots, requests.data(), &index, &flag, &status);
  REQUIRE(flag && index == MPI_UNDEFINED);
  MPI_Waitsome(kSlots, requests.data(), &count, indices, MPI_STATUSES_IGNORE);
  REQUIRE(count == MPI_UNDEFINED);
}

void signal(int peer) { MPI_Send(nullptr, 0, MPI_INT, peer, 1, MPI_COMM_WORLD); }
void await(int peer) { MPI_Recv(nullptr, 0, MPI_INT, peer, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }

// Rank 3 holds the sum back, so rank 0 must see it as pending, and MPI's own request pass it.
void pendingIsNotComplete() {
  Sum sum(4);
  if (rank == 3) await(0);
  MPI_Request requests[] = {sum.start(), MPI_REQUEST_NULL};
  if (rank == 1) signal(0);
  if (rank == 0) {
    int flag = 1, index = 0, count = -1;
    MPI_Test(requests, &flag, MPI_STATUS_IGNORE);
    REQUIRE(!flag);
    MPI_Request_get_status(requests[0], &flag, MPI_STATUS_IGNORE);
    REQUIRE(!flag);
    MPI_Testany(2, requests, &index, &flag, MPI_STATUS_IGNORE);
    REQUIRE(!flag && index == MPI_UNDEFINED);
    MPI_Testsome(2, requests, &count, &index, MPI_STATUSES_IGNORE);
    REQUIRE(count == 0);
#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
    MPI_Request_get_status_all(2, requests, &flag, MPI_STATUSES_IGNORE);
    REQUIRE(!flag);
#endif
    MPI_Irecv(nullptr, 0, MPI_INT, 1, 1, MPI_COMM_WORLD, &requests[1]);
    MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
    REQUIRE(index == 1);
    signal(3);
  }
  for (int flag = 0; !flag;) MPI_Request_get_status(requests[0], &flag, MPI_STATUS_IGNORE);
  REQUIRE(sum.right() && requests[0] != MPI_REQUEST_NULL);
  int flag = 0;
  MPI_Test(requests, &flag, MPI_STATUS_IGNORE);
  REQUIRE(flag && requests[0] == MPI_REQUEST_NULL);
  ++taken;
}

int handled = 0;
void countError(MPI_Comm*, int*, ...) { ++handled; }                      // NOLINT(cert-dcl50-cpp): MPI's signature
void throwError(MPI_Comm*, int*, ...) { throw std::range_error("MPI"); }  // NOLINT(cert-dcl50-cpp): likewise

}  // namespace

void completions() {
  Sum lasting(2);
  MPI_Request persistent = lasting.plan();
  for (const Form& form : {all(true), all(false), any(true), any(false), some(true), some(false)}) {
    Sum sum(1);
    std::ranges::fill(lasting.output, -1);
    int received = -1;
    Requests requests = {sum.start(), MPI_REQUEST_NULL, MPI_REQUEST_NULL, persistent, MPI_REQUEST_NULL};
    MPI_Irecv(&received, 1, MPI_INT, rank ^ 2, kTag, MPI_COMM_WORLD, &requests[1]);
    MPI_Start(&requests[3]);
    MPI_Issend(&rank, 1, MPI_INT, rank ^ 2, kTag, MPI_COMM_WORLD, &requests[4]);
    Statuses statuses{};
    std::vector<int> completed;
    while (completed.size() < 4) {
      for (const int index : form(requests, statuses)) {
        completed.push_back(index);
        REQUIRE(requests.at(index) == (index == 3 ? persistent : MPI_REQUEST_NULL));
        REQUIRE((index != 0 || sum.right()) && (index != 3 || lasting.right()));
      }
    }
    REQUIRE(std::ranges::is_permutation(completed, std::vector{0, 1, 3, 4}));
    REQUIRE(received == (rank ^ 2) && statuses[1].MPI_SOURCE == (rank ^ 2) && statuses[1].MPI_TAG == kTag);
    REQUIRE(isEmpty(statuses[0]) && isEmpty(statuses[3]));
    requireNoneActive(requests);
    taken += 2;
  }
  MPI_Request_free(&persistent);
  REQUIRE(persistent == MPI_REQUEST_NULL);
  pendingIsNotComplete();
}

// The standard lets each rank start them in its own order. Each start reads the input afresh.
void persistentRequests() {
  Sum first(0), second(100);
  int received = -1;
  MPI_Request requests[] = {first.plan(), second.plan(), MPI_REQUEST_NULL};
  MPI_Recv_init(&received, 1, MPI_INT, rank ^ 1, kTag, MPI_COMM_WORLD, &requests[2]);
  if (rank % 2) std::swap(requests[0], requests[1]);
  for (int round = 0; round < 3; ++round) {
    for (int& value : first.input) ++value;
    first.expected += kRanks;
    MPI_Startall(3, requests);
    MPI_Send(&round, 1, MPI_INT, rank ^ 1, kTag, MPI_COMM_WORLD);
    MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    REQUIRE(first.right() && second.right() && received == round);
    taken += 2;
  }
  for (MPI_Request& request : requests) MPI_Request_free(&request);
}

// Each of these hangs unless one library goes on while a rank blocks in the other.
void progress() {
  std::vector<char> large(8 << 20);
  const int bytes = static_cast<int>(large.size());
  for (const bool blocking : {true, false}) {
    Sum sum(1);
    MPI_Request send = MPI_REQUEST_NULL;
    if (rank == 0) MPI_Isend(large.data(), bytes, MPI_BYTE, 3, 0, MPI_COMM_WORLD, &send);
    if (rank == 3) MPI_Recv(large.data(), bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Request request = blocking ? (sum.run(), MPI_REQUEST_NULL) : sum.start();
    for (int flag = 0; !flag;) MPI_Test(&request, &flag, MPI_STATUS_IGNORE);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    REQUIRE(sum.right());
  }
  Sum sum(2, 500'000);
  MPI_Request request = sum.start();
  if (rank == 0) await(3);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  if (rank == 3) signal(0);
  REQUIRE(sum.right());
  taken += 3;
}

// The other ranks need rank 0's part of the write before they start their sums.
void besideFiles() {
  MPI_File file = MPI_FILE_NULL;
  MPI_File_open(MPI_COMM_WORLD, "written", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
  for (const bool waits : {true, false}) {
    Sum sum(3);
    MPI_Request requests[2];
    MPI_File_iwrite_at_all(file, rank, sum.input.data(), sum.count(), MPI_INT, requests);
    if (rank > 0) MPI_Wait(requests, MPI_STATUS_IGNORE);
    requests[1] = sum.start();
    for (int flag = waits; !flag;) MPI_Testall(2, requests, &flag, MPI_STATUSES_IGNORE);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    REQUIRE(sum.right());
  }
  MPI_File_close(&file);
}

void threads() {
  const auto work = [](MPI_Comm parent, int salt) {
    MPI_Comm comm = MPI_COMM_NULL;
    MPI_Comm_dup(parent, &comm);
    for (int i = 0; i < 20; ++i) {
      Sum blocking(salt + i), other(-salt - i);
      MPI_Request request = other.start(comm);
      blocking.run(comm);
      MPI_Waitall(1, &request, MPI_STATUSES_IGNORE);
      REQUIRE(blocking.right() && other.right());
      taken += 2;
    }
    MPI_Comm_free(&comm);
    MPI_Comm_free(&parent);
  };
  std::array<MPI_Comm, 3> parents{};
  for (MPI_Comm& parent : parents) MPI_Comm_dup(MPI_COMM_WORLD, &parent);
  std::vector<std::jthread> workers;
  workers.reserve(parents.size());
  for (MPI_Comm parent : parents) workers.emplace_back(work, parent, 1000 * workers.size());
}

// Ranks that give different counts fail on Hushring's executor, where MPI's own would be undefined.
void failures() {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  MPI_Comm_create_errhandler(countError, &handler);
  MPI_Comm_set_errhandler(comm, handler);
  MPI_Errhandler_free(&handler);

  Sum fine(1), unequal(1, rank == 3 ? 11 : 10);
  // Rank 3 starts last, so no start can meet the failure.
  for (int peer = 0; rank == 3 && peer < 3; ++peer) await(peer);
  MPI_Request requests[] = {fine.start(), unequal.start(comm)};
  if (rank < 3) signal(3);
  MPI_Status statuses[2];
  statuses[0].MPI_ERROR = -1;
  REQUIRE(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS && handled == 1);
  REQUIRE(fine.right() && statuses[0].MPI_ERROR == MPI_SUCCESS && requests[1] == MPI_REQUEST_NULL);
  ++taken;

  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(statuses[1].MPI_ERROR, text.data(), &length);
  REQUIRE(text.find("hushring: ") != text.npos && text.find("allreduce") != text.npos);
  REQUIRE(fine.run(comm) == statuses[1].MPI_ERROR && handled == 2);
  MPI_Comm_free(&comm);

  // Only rank 3's buffers overlap, and the handler throws.
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  MPI_Comm_create_errhandler(throwError, &handler);
  MPI_Comm_set_errhandler(comm, handler);
  MPI_Errhandler_free(&handler);
  try {
    MPI_Allreduce(fine.input.data(), rank == 3 ? &fine.input[1] : fine.output.data(), 9, MPI_INT, MPI_SUM, comm);
  } catch (const std::range_error&) {
    ++handled;
  }
  REQUIRE(handled == 3);
  MPI_Comm_free(&comm);
}
