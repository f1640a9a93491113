// Keeps an MPI that the guard cannot see from starting: one that is linked statically, hidden in another library, or
// in a process that has lost the preload. The command sets these variables to a value that MPI_Init refuses and
// prints, and the guard unsets them when it has stepped in at an MPI library's start.
#pragma once

namespace hushring::mpi {

// Open MPI's and MPICH's. Each has so few choices that nobody sets it.
inline constexpr const char* kInterlockVariables[] = {"OMPI_MCA_bml", "MPIR_CVAR_IEXSCAN_INTRA_ALGORITHM"};
inline constexpr char kInterlockValue[] = "hushring-cannot-seal-an-MPI-that-is-static-or-has-no-guard";

}  // namespace hushring::mpi
