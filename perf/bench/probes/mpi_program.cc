// mpi_program SECONDS
// A rank of two-nodes.sh that knows nothing of Hushring. It prints the microseconds of three patterns as JSON.
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <thread>
#include <vector>

namespace {

constexpr int kFloats = 1 << 20;

// Ranks that take no part sleep, so as to leave their cores to the others.
void meet() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

// Microseconds for one step at the slowest rank, over about that many seconds.
double timeOf(const std::function<void()>& step, int trials, double seconds) {
  const auto each = [&](int steps) {
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    for (int i = 0; i < steps; ++i) step();
    double slowest = (MPI_Wtime() - start) / steps;
    meet();
    MPI_Allreduce(MPI_IN_PLACE, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return slowest;
  };
  each(trials);  // which makes the connections
  return 1e6 * each(static_cast<int>(std::clamp(seconds / each(trials), 1.0, 1e6)));
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const double seconds = argc > 1 ? std::strtod(argv[1], nullptr) : 1;
  int rank = 0, size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  std::vector<float> input(kFloats, static_cast<float>(rank + 1)), output(kFloats);
  const auto require = [&](int count, int value) {
    if (std::count(output.begin(), output.end(), static_cast<float>(value)) != count) MPI_Abort(MPI_COMM_WORLD, 1);
    std::ranges::fill(output, 0);
  };

  const auto allreduce = [&](int count, int trials) {
    const auto step = [&] { MPI_Allreduce(input.data(), output.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); };
    const double time = timeOf(step, trials, seconds);
    require(count, size * (size + 1) / 2);
    return time;
  };
  const double large = allreduce(kFloats, 1), small = allreduce(1, 100);

  const int far = size / 2;
  const auto there = [&] {
    if (rank == 0) MPI_Send(input.data(), kFloats, MPI_FLOAT, far, 0, MPI_COMM_WORLD);
    if (rank != 0 && rank != far) return;
    MPI_Recv(output.data(), kFloats, MPI_FLOAT, far - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == far) MPI_Send(output.data(), kFloats, MPI_FLOAT, 0, 0, MPI_COMM_WORLD);
  };
  const double pingPong = timeOf(there, 1, seconds) / 2;
  if (rank == 0) {
    require(kFloats, 1);
    std::printf("{\"large\": %f, \"small\": %f, \"pingpong\": %f}\n", large, small, pingPong);
  }
  return MPI_Finalize();
}
