// Under HUSHRING_MPI, steps in at the start of whichever MPI the process loads, and whenever it does.
#pragma once

#include "base/loaded_object.h"

namespace hushring::guard {

// It stays true if the program clears its environment.
bool mpiWanted();

// Whether this is the object that defines PMPI_Init.
bool isMpiLibrary(const LoadedObject& object);

// For each new object, under the loader's lock. It leads an MPI library's start through the guard, and its other
// functions to the profiling library once that is loaded.
void redirectMpi(const LoadedObject& object);
// Once the objects that the process starts with have been through that.
void warnIfMpiMayGoUnseen();

}  // namespace hushring::guard
