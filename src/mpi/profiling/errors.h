// Turns failures into MPI's error codes, and hands them to the communicator's error handler.
#pragma once

#include <hushring/hushring.h>
#include <mpi.h>

#include <exception>

namespace hushring::mpi {

// Throws with the C API's message.
void check(hushring_status status);

// Throws for a call of MPI's that has failed, and has called the handler itself.
void checkMpi(int code);

// Logs the failure, and returns a new code that has its message. It calls the handler, which by
// default ends the job. A C++ program's handler may throw, so nothing between it and the program catches.
int report(MPI_Comm comm, const std::exception_ptr& failure);

template <class Body>
int guarded(MPI_Comm comm, Body body) {
  try {
    body();
  } catch (...) {
    return report(comm, std::current_exception());
  }
  return MPI_SUCCESS;
}

}  // namespace hushring::mpi
