// What happens around MPI_Init under HUSHRING_MPI. It includes no mpi.h, as it runs beside every MPI.
#pragma once

namespace hushring::mpi {

// `library` is the path of the MPI library. These two log the cause and return false if it could send in clear.

// Sets the variables again, since a script or the program may have changed them.
bool admit(const char* library) noexcept;
// After MPI has started: checks what it has really chosen. If that is unsafe it aborts the job through MPI, as programs
// ignore the status of MPI_Init.
bool confirm(const char* library) noexcept;

// Once there is an MPI_COMM_WORLD. Loads and starts the profiling library that was built for this MPI, from the folder
// of the file `beside`, and warns if there is none.
void startWorld(const char* library, const char* beside) noexcept;

// In MPI_Finalize, MPICH flushes UCX's endpoints and then blocks in its launcher's barrier. Over TCP a flush needs an
// answer, so a rank hangs if its peer is in that barrier already. The ranks therefore meet first, which shows that
// every message has arrived. From then on this is true, and the guard leaves the flushes out.
bool allDelivered() noexcept;
// That meeting for a program with no MPI_COMM_WORLD. `session` points to the handle of its last session.
void endLastSession(const char* library, const void* session) noexcept;

}  // namespace hushring::mpi
