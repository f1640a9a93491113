#include "cli/sealing.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "cli/launchers.h"
#include "nccl/nvlink.h"

namespace hushring::cli {
namespace {

using Libraries = std::vector<std::string>;

Libraries entriesOf(const Libraries& lists) {
  Libraries entries;
  for (const std::string& list : lists) {
    for (const std::string_view entry : split(list, ',')) entries.emplace_back(entry);
  }
  return entries;
}

bool has(const Libraries& libraries, const std::string& library) { return std::ranges::count(libraries, library) > 0; }

void assignList(std::vector<nccl::Assignment>& assignments, const char* name, const Libraries& added,
                const Libraries& removed) {
  const std::string old(environmentValue(name));
  Libraries all = entriesOf({old}), kept;
  all.insert(all.end(), added.begin(), added.end());
  std::string list;
  for (const std::string& library : all) {
    if (has(removed, library) || has(kept, library)) continue;
    list += concat(kept.empty() ? "" : ",", library);
    kept.push_back(library);
  }
  if (list != old) assignments.push_back({name, list});
}

// The guard knows only programs and shared libraries, so naming a script would seal nothing.
void refuseScript(const std::string& library) {
  const std::optional<std::filesystem::path> program = findProgram(library);
  if (!library.ends_with(".py") && !(program && isScript(*program))) return;
  throw Error(Error::kUsage, "--seal ", printable(library),
              " names a script, whose sockets are opened by its interpreter. Name that, or for Python `_socket`");
}

}  // namespace

std::vector<nccl::Assignment> sealAssignments(const JobOptions& options) {
  const Libraries seal = entriesOf(options.seal), noSeal = entriesOf(options.noSeal);
  for (const std::string& library : seal) {
    refuseScript(library);
    if (has(noSeal, library)) throw Error(Error::kUsage, "both --seal and --no-seal name ", printable(library));
    if (!settings().guard) throw Error(Error::kUsage, "--seal needs the guard, and HUSHRING_GUARD is off");
  }
  std::vector<nccl::Assignment> assignments;
  assignList(assignments, "HUSHRING_SEAL", seal, noSeal);
  assignList(assignments, "HUSHRING_NO_SEAL", noSeal, seal);
  return assignments;
}

void noteExceptions() {
  if (!settings().guard) logInfo("HUSHRING_GUARD is off, so NCCL's own sockets, PyTorch's and ZeroMQ's stay in clear");
  if (settings().trustNvlink) logInfo(nccl::describeNvlink(settings()));
}

}  // namespace hushring::cli
