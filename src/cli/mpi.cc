#include "cli/mpi.h"

#include <algorithm>
#include <fstream>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "cli/launchers.h"
#include "mpi/interlock.h"
#include "mpi/variables.h"

namespace hushring::cli {
namespace {

bool wantedByVariable() {
  const std::string value = lowercase(environmentValue("HUSHRING_MPI"));
  return !value.empty() && value != "off";
}

bool holdsMpi(const std::filesystem::path& program) {
  // Constants of MPICH and its derivatives, and of Open MPI. They are reversed, so that this program lacks them.
  std::string marks[] = {"_MARAP_RIPM", "detacnurt egassem :ETACNURT_RRE_IPM"};
  for (std::string& mark : marks) std::ranges::reverse(mark);
  constexpr size_t kOverlap = 64, kBlock = 1 << 20;
  std::string block(kOverlap + kBlock, '\0');
  for (std::ifstream file(program); file.read(&block[kOverlap], kBlock).gcount() > 0;) {
    const std::string_view text(block.data(), kOverlap + file.gcount());
    if (std::ranges::any_of(marks, [&](const std::string& mark) { return text.find(mark) != text.npos; })) return true;
    block.replace(0, kOverlap, block, kBlock, kOverlap);
  }
  return false;
}

}  // namespace

std::vector<nccl::Assignment> mpiAssignments(const JobOptions& options) {
  std::vector<nccl::Assignment> assignments;
  if (!options.mpi && !wantedByVariable()) return assignments;
  if (!settings().guard) throw Error(Error::kUsage, "--mpi needs the guard, and HUSHRING_GUARD is off");
  if (!wantedByVariable()) assignments.push_back({"HUSHRING_MPI", "on"});
  for (const char* const name : mpi::kInterlockVariables) assignments.push_back({name, mpi::kInterlockValue});
  for (const mpi::Family family : {mpi::Family::kOpenMpi, mpi::Family::kMpich}) {
    // MPICH's variables would hold a vendor's NCCL plugin to TCP too. Should the program use MPICH after all, the guard
    // sets them.
    if (family == mpi::Family::kMpich && std::getenv("OMPI_COMM_WORLD_SIZE")) continue;
    for (const mpi::Variable& variable : mpi::confiningVariables(family)) {
      if (!variable.note.empty()) logInfo(variable.note);
      assignments.push_back({variable.name, variable.value});
    }
  }
  return assignments;
}

void refuseStaticMpi(const std::string& program, const JobOptions& options) {
  if (!options.mpi && !wantedByVariable()) return;
  if (const auto file = findProgram(program); file && !isScript(*file) && holdsMpi(*file)) {
    throw Error(Error::kUsage, printable(program),
                " has MPI linked in statically, where it cannot be sealed. Link it with MPI's shared library");
  }
}

}  // namespace hushring::cli
