#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/mpi.h"
#include "cli/named_files.h"
#include "cli/sealing.h"
#include "coll/aggregator/protocol.h"
#include "crypto/job_key.h"

namespace hushring::cli {
namespace {

std::string exportLine(const nccl::Assignment& assignment) {
  std::string line = "export " + assignment.name + "='";
  for (const char c : assignment.value) line += c == '\'' ? R"('\'')" : std::string(1, c);
  return line + "'\n";
}

// Must run before any path is printed, since a key may have been given in place of one.
void checkKeys() {
  const std::string& keyFile = settings().keyFile;
  if (keyFile.empty() && !settings().keyInEnvironment) {
    logWarning("no key yet: the job needs HUSHRING_KEY_FILE or HUSHRING_KEY");
  } else if (!settings().keyInEnvironment && readableOnlyOnce(keyFile)) {
    logWarning("the key is left unread in ", keyFile, ", where one process can read it; `hushring run` serves many");
  } else {
    JobKey::fromSettings(settings());
  }
  if (const std::string& path = settings().aggregatorKeyFile; !path.empty() && !readableOnlyOnce(path)) {
    aggregator::admissionKey(path);
  }
}

// Only a warning, since the job may start later, or on another machine.
void warnOfNamedFiles() {
  try {
    checkNamedFiles();
  } catch (const Error& error) {
    logWarning(error.what());
  }
}

}  // namespace

int env(const JobOptions& options) {
  const Descriptor output(STDOUT_FILENO);
  const auto print = [&](const std::string& text) { writeAll(output, asBytes(text), "standard output"); };
  // `eval "$(hushring env)"` ignores our status. So NCCL_NET goes out first, whatever follows, which stops NCCL from
  // falling back to plaintext, and a last `false` hands the failure on.
  try {
    for (const nccl::Assignment& assignment : nccl::ncclAssignments(options.collNet)) print(exportLine(assignment));
    print(exportLine(nccl::libraryPathAssignment()));
    for (const nccl::Assignment& assignment : nccl::guardAssignments()) print(exportLine(assignment));
    for (const nccl::Assignment& assignment : sealAssignments(options)) print(exportLine(assignment));
    for (const nccl::Assignment& assignment : nccl::ucxAssignments()) print(exportLine(assignment));
    for (const nccl::Assignment& assignment : mpiAssignments(options)) print(exportLine(assignment));
    checkKeys();
    warnOfNamedFiles();
    for (const nccl::Assignment& assignment : absolutePathAssignments()) print(exportLine(assignment));
    nccl::warnOfVendorPlugin();
    noteExceptions();
  } catch (...) {
    print("false\n");
    throw;
  }
  return 0;
}

}  // namespace hushring::cli
