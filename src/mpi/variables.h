// The variables that keep an MPI library to TCP and shared memory. docs/guide/mpi.md lists them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace hushring::mpi {

enum class Family { kOpenMpi, kMpich };

struct Variable {
  std::string name, value;
  std::string note;  // says which choice of the user's is overruled, if one is
};

// Those that the environment lacks or has otherwise. A choice among the sealed transports is kept, whether the
// environment or a parameter file has it.
std::vector<Variable> confiningVariables(Family family);

// Throws unless Open MPI's selection of components, which `valueOf` gives for each framework, admits only sealed ones.
void requireSealedSelection(const std::function<std::optional<std::string>(const char* framework)>& valueOf);

// Throws if a loaded file is a component of Open MPI's that may have a network of its own, and that we do not know.
void requireKnownComponent(std::string_view file);

}  // namespace hushring::mpi
