#include "rank.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>

void fail(const char* what, const char* file, int line) {
  std::fprintf(stderr, "rank %d: %s:%d: %s\n", rank, file, line, what);
  MPI_Abort(MPI_COMM_WORLD, 3);
}

int Sum::run(MPI_Comm comm) { return MPI_Allreduce(input.data(), output.data(), count(), MPI_INT, MPI_SUM, comm); }

MPI_Request Sum::start(MPI_Comm comm) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(input.data(), output.data(), count(), MPI_INT, MPI_SUM, comm, &request);
  return request;
}

MPI_Request Sum::plan(MPI_Comm comm) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Allreduce_init(input.data(), output.data(), count(), MPI_INT, MPI_SUM, comm, MPI_INFO_NULL, &request);
  return request;
}

namespace {

// Sends "MARKER-" and the name of each kind of call from the first node to the second.
void markers() {
  constexpr int kBytes = 1 << 16;
  const auto carry = [](const std::string& kind, auto call) {
    std::string marked;
    while (marked.size() < kBytes) marked += "MARKER-" + kind + ' ';
    marked.resize(kBytes);
    std::string buffer = rank == 0 ? marked : std::string(kBytes, '\0');
    call(buffer.data());
    REQUIRE(rank != 3 || buffer == marked);
  };
  carry("send", [](char* data) {
    if (rank == 0) MPI_Send(data, kBytes, MPI_BYTE, 3, 0, MPI_COMM_WORLD);
    if (rank == 3) MPI_Recv(data, kBytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  });
  carry("bcast", [](char* data) { MPI_Bcast(data, kBytes, MPI_BYTE, 0, MPI_COMM_WORLD); });
  carry("allreduce", [](char* data) { MPI_Allreduce(MPI_IN_PLACE, data, kBytes, MPI_BYTE, MPI_BOR, MPI_COMM_WORLD); });
  ++taken;
  carry("scan", [](char* data) { MPI_Scan(MPI_IN_PLACE, data, kBytes, MPI_BYTE, MPI_BOR, MPI_COMM_WORLD); });
  carry("put", [](char* data) {
    MPI_Win window = MPI_WIN_NULL;
    MPI_Win_create(data, kBytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
    if (rank == 0) MPI_Put(data, kBytes, MPI_BYTE, 3, 0, kBytes, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
  });
}

// Rank 0 starts a first reduction and then sends what the others need before they can start theirs.
void firstUseDoesNotBlock(MPI_Comm comm) {
  Sum sum(5);
  int token = 0;
  if (rank > 0) MPI_Recv(&token, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Request request = sum.start(comm);
  for (int peer = 1; rank == 0 && peer < kRanks; ++peer) MPI_Send(&token, 1, MPI_INT, peer, 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  REQUIRE(sum.right());
}

void communicators() {
  MPI_Comm reversed = MPI_COMM_NULL, pair = MPI_COMM_NULL, late = MPI_COMM_NULL, inter = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
  firstUseDoesNotBlock(reversed);
  int blocks[kRanks] = {10, 20, 30, 40}, block = 0;
  MPI_Reduce_scatter_block(blocks, &block, 1, MPI_INT, MPI_SUM, reversed);
  REQUIRE(block == 4 * blocks[3 - rank]);
  Sum outliving(1);
  MPI_Request request = outliving.start(reversed);
  MPI_Comm_free(&reversed);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  REQUIRE(outliving.right());
  taken += 3;

  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, 0, &pair);
  int total = 0;
  MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, pair);
  REQUIRE(total == (rank % 2 ? 4 : 2));
  ++taken;
  MPI_Intercomm_create(pair, 0, MPI_COMM_WORLD, 1 - rank % 2, 0, &inter);
  MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, inter);
  REQUIRE(total == (rank % 2 ? 2 : 4));
  MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_SELF);
  REQUIRE(total == rank);

  // No blocking call has made this one, so MPI has its reductions until one does.
  MPI_Comm_idup(MPI_COMM_WORLD, &late, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  firstUseDoesNotBlock(late);
  Sum sum(2);
  REQUIRE(sum.run(late) == MPI_SUCCESS && sum.right());
  firstUseDoesNotBlock(late);
  taken += 2;
  for (MPI_Comm* comm : {&pair, &late, &inter}) MPI_Comm_free(comm);
}

// Only rank 0's node holds the first ten, so the ranks reach the limit of 32 at different times.
void manyCommunicators() {
  std::vector<MPI_Comm> comms(40);
  for (size_t i = 0; i < comms.size(); ++i) {
    MPI_Comm_split(MPI_COMM_WORLD, i < 10 && rank > 1 ? MPI_UNDEFINED : 0, 0, &comms[i]);
    if (comms[i] == MPI_COMM_NULL) continue;
    int total = 0;
    MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, comms[i]);
    REQUIRE(total == (i < 10 ? 1 : 6));
    taken += i < 31;
  }
  for (MPI_Comm& comm : comms) {
    if (comm != MPI_COMM_NULL) MPI_Comm_free(&comm);
  }
  for (int i = 0; i < 300; ++i) {
    MPI_Comm_dup(MPI_COMM_WORLD, comms.data());
    Sum sum(i);
    if (i % 100 == 99) REQUIRE(sum.run(comms[0]) == MPI_SUCCESS && sum.right() && ++taken);
    MPI_Comm_free(comms.data());
  }
}

// Rank 3 sends last, and reaches MPI_Finalize long after its peer.
void lateSender() {
  if (rank == 0) MPI_Recv(nullptr, 0, MPI_INT, 3, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank != 3) return;
  MPI_Send(nullptr, 0, MPI_INT, 0, 0, MPI_COMM_WORLD);
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
}

// For jobs without Hushring, where MPICH on UCX's TCP may hang in MPI_Finalize.
void quit() {
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) MPI_Abort(MPI_COMM_WORLD, 7);
  MPI_Barrier(MPI_COMM_WORLD);
}

// The copy of the program's attribute is older than any of Hushring's, and MPI gives the next communicator its handle.
void reduceInFree() {
  const auto callback = [](MPI_Comm comm, int, void*, void*) {
    Sum sum(8);
    REQUIRE(sum.run(comm) == MPI_SUCCESS && sum.right());
    return MPI_SUCCESS;
  };
  int keyval = 0, total = 0;
  MPI_Comm parent = MPI_COMM_NULL, child = MPI_COMM_NULL;
  MPI_Comm_create_keyval(MPI_COMM_DUP_FN, callback, &keyval, nullptr);
  MPI_Comm_dup(MPI_COMM_WORLD, &parent);
  MPI_Comm_set_attr(parent, keyval, nullptr);
  MPI_Comm_dup(parent, &child);
  MPI_Comm_free(&child);
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, 0, &child);
  MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, child);
  REQUIRE(total == (rank % 2 ? 4 : 2));
  ++taken;
  for (MPI_Comm* comm : {&child, &parent}) MPI_Comm_free(comm);
}

// As PETSc and HDF5 do.
void reduceInFinalize() {
  const auto callback = [](MPI_Comm, int, void*, void*) {
    Sum sum(9);
    REQUIRE(sum.run() == MPI_SUCCESS && sum.right());
    ++taken;
    return MPI_SUCCESS;
  };
  int keyval = 0;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, callback, &keyval, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, keyval, nullptr);
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, void (*)()> scenarios = {{"markers", markers},
                                                       {"types", everyType},
                                                       {"others", leftToMpi},
                                                       {"gpu", onGpu},
                                                       {"completions", completions},
                                                       {"persistent", persistentRequests},
                                                       {"progress", progress},
                                                       {"threads", threads},
                                                       {"failures", failures},
                                                       {"communicators", communicators},
                                                       {"many", manyCommunicators},
                                                       {"late", lateSender},
                                                       {"quit", quit},
                                                       {"scrub", [] {}},
                                                       {"files", besideFiles},
                                                       {"free", reduceInFree},
                                                       {"finalize", reduceInFinalize}};
  const std::vector<std::string> chosen(argv + 1, argv + argc);
  if (std::ranges::count(chosen, "scrub")) unsetenv("HUSHRING_MPI");
  int provided = 0, size = 0;
  const int status = std::ranges::count(chosen, "threads")
                         ? MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided)
                         : MPI_Init(&argc, &argv);
  if (status != MPI_SUCCESS) return 4;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  REQUIRE(size == kRanks || chosen.empty());
  for (const std::string& name : chosen) scenarios.at(name)();
  MPI_Finalize();
  std::printf("rank %d is done, with %d to take\n", rank, taken.load());
}
