// Which of MPI's communicators have one of the C API's. Every rank gets the same answer from each function here, since
// what differs between ranks is put to a vote first.
#pragma once

#include <atomic>

#include "mpi/profiling/joining.h"
#include "mpi/profiling/memory.h"

namespace hushring::mpi {

// A communicator of the C API.
struct Team {
  Team(Handle joined, int gpu);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  // Where this rank fails to begin a reduction, the others would wait for ever, or pair theirs with its next one.
  template <class Body>
  void orAbort(Body body) const {
    try {
      body();
    } catch (...) {
      hushring_comm_abort(handle.get());
      throw;
    }
  }

  const Handle handle;
  const int device, rank, size;
};

// What is kept for a communicator of MPI's. Its collectives never run at once, so it needs no lock.
class Communicator {
 public:
  // Null for an inter-communicator, and for one with processes of another MPI_COMM_WORLD, which may lack this library.
  static std::shared_ptr<Communicator> of(MPI_Comm comm);

  // Calls MPI's function to free the communicator. Reductions in its attributes' callbacks go to MPI, as whatever was
  // kept for it then would outlive it, under a handle that MPI uses again.
  static int free(MPI_Comm* comm, int (*theirs)(MPI_Comm*));

  Communicator(MPI_Comm comm, int size) : comm_(comm), size_(size) {}

  // Whose error handler to call: MPI_COMM_WORLD once this one has been freed.
  MPI_Comm handle() const { return comm_; }
  void noteFreed() { comm_ = MPI_COMM_WORLD; }

  // For the blocking call that has made the communicator. A non-blocking reduction could not wait for the other ranks.
  void prepare();

  // These give the team for a reduction of buffers on `device`, or null to leave it to MPI.
  std::shared_ptr<Team> forBlocking(int device);
  std::shared_ptr<Team> forNonBlocking(int device);
  // A new one, since ranks may start their persistent requests in different orders.
  std::shared_ptr<Team> forPersistent(int device);

 private:
  void noteUse(int device);
  void review();
  std::shared_ptr<Team> vote(bool willing, bool wanted, int device);

  std::atomic<MPI_Comm> comm_;
  const int size_;
  std::shared_ptr<Team> team_;
  uint64_t blockingCalls_ = 0;
  int firstDevice_ = kHost;
  bool unused_ = false;
};

// Just after MPI_Init, and just after MPI_Finalize.
void startCommunicators();
void endCommunicators();

// A generalized request that does nothing, and that only MPI_Grequest_complete ends.
MPI_Request pendingRequest();

// Lets MPI move its own traffic on, which another rank may need before it joins a reduction.
void advanceMpi() noexcept;

}  // namespace hushring::mpi
