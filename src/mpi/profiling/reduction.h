// One allreduce or reduce-scatter of MPI's, on a team. It may be run any number of times.
#pragma once

#include "mpi/profiling/arithmetic.h"
#include "mpi/profiling/communicators.h"

namespace hushring::mpi {

struct Call {
  const void* input;  // the output, for MPI_IN_PLACE
  void* output;
  size_t count;  // of the output's elements
  Arithmetic arithmetic;
  bool scatters;
  int inputDevice, outputDevice;
};

// Buffers that the team cannot take as they are go through a copy on the host. That is each rank's own decision, as
// the other ranks see no difference.
class Reduction {
 public:
  Reduction(std::shared_ptr<Team> team, const Call& call) : team_(std::move(team)), call_(call) {}
  Reduction(const Reduction&) = delete;
  Reduction& operator=(const Reduction&) = delete;

  const Team& team() const { return *team_; }

  void run();

  // For an allreduce. After `start`, call `advance` until it returns true or throws.
  void start();
  bool advance(bool waits);

 private:
  // Programs count on the rest of that buffer staying as it was, so the executor may not work in it.
  bool scattersInPlace() const { return call_.scatters && call_.input == call_.output; }
  bool direct() const;
  void prepare();
  void conclude();

  const std::shared_ptr<Team> team_;
  const Call call_;
  std::unique_ptr<uint8_t[]> elements_, numbers_;
  const uint8_t* input_ = nullptr;  // these two are what the team is given
  uint8_t* output_ = nullptr;
  hushring_request* request_ = nullptr;
};

}  // namespace hushring::mpi
