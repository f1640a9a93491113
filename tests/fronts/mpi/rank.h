// An MPI program that knows nothing of Hushring. `rank SCENARIO...` runs each on four ranks, and checks every result.
#pragma once

#include <mpi.h>

#include <atomic>
#include <vector>

#ifdef OPEN_MPI
#include <mpi-ext.h>
#if OMPI_MAJOR_VERSION < 5
#define MPI_Allreduce_init MPIX_Allreduce_init
#endif
#endif

#define REQUIRE(condition) ((condition) ? void() : fail(#condition, __FILE__, __LINE__))
void fail(const char* what, const char* file, int line);

constexpr int kRanks = 4;
inline int rank;
// The reductions that Hushring's executor should have run on this rank. The test compares it with the counter.
inline std::atomic<int> taken;

// A sum whose result tells it from sums with another `salt`.
struct Sum {
  explicit Sum(int salt, size_t count = 1000) : input(count, salt + rank), output(count, -1), expected(4 * salt + 6) {}
  int count() const { return static_cast<int>(input.size()); }
  bool right() const { return output == std::vector(input.size(), expected); }
  int run(MPI_Comm comm = MPI_COMM_WORLD);
  MPI_Request start(MPI_Comm comm = MPI_COMM_WORLD);
  MPI_Request plan(MPI_Comm comm = MPI_COMM_WORLD);

  std::vector<int> input, output;
  int expected;
};

void everyType();
void leftToMpi();
void onGpu();
void completions();
void persistentRequests();
void progress();
void besideFiles();
void threads();
void failures();
