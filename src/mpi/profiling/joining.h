// Creates a communicator of the C API for one of MPI's, with MPI's sealed collectives as its rendezvous.
#pragma once

#include <hushring/hushring.h>
#include <mpi.h>

#include <memory>

namespace hushring::mpi {

using Handle = std::unique_ptr<hushring_comm, hushring_status (*)(hushring_comm*)>;

// Collective, and for ranks that have just met, as a late one would time out. If any rank fails, every rank gets null,
// and one logs the cause. All give the same `creation`, which no other communicator has.
Handle join(MPI_Comm comm, int64_t creation, int device);

}  // namespace hushring::mpi
