#include <fcntl.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/file.h"
#include "cli/commands.h"
#include "cli/launchers.h"
#include "cli/mpi.h"
#include "cli/named_files.h"
#include "cli/sealing.h"
#include "coll/aggregator/protocol.h"
#include "crypto/job_key.h"
#include "net/transport/tcp/interfaces.h"

namespace hushring::cli {
namespace {

constexpr int kCannotExecute = 126, kNotFound = 127;  // as in a shell
constexpr int kLowestKeyDescriptor = 100;             // above those that scripts redirect

// Keeps the key in an unnamed file that stays open across exec. Its path under /proc works for every descendant, even
// one whose launcher closes descriptors, and the key reaches neither a disk nor the environment.
std::string holdInMemory(const JobKey& key) {
  const int held = fcntl(key.inMemoryFile("hushring-key").get(), F_DUPFD, kLowestKeyDescriptor);
  if (held < 0) throw Error(Error::kSystem, "cannot keep the key in memory: ", describeErrno());
  return concat("/proc/", std::filesystem::read_symlink("/proc/self").string(), "/fd/", held);
}

void assign(const nccl::Assignment& assignment) {
  if (setenv(assignment.name.c_str(), assignment.value.c_str(), 1) != 0) {
    throw Error(Error::kSystem, "cannot set ", assignment.name, ": ", describeErrno());
  }
}

void handOn(const char* variable, const std::string& path, const JobKey& key) {
  if (!path.empty() && readableOnlyOnce(path)) assign({variable, holdInMemory(key)});
}

}  // namespace

int run(const std::vector<std::string>& command, const JobOptions& options) {
  const Settings& chosen = settings();
  refuseLaunchers(command);
  refuseStaticMpi(command[0], options);
  assign(nccl::libraryPathAssignment());
  for (const nccl::Assignment& assignment : nccl::guardAssignments()) assign(assignment);
  for (const nccl::Assignment& assignment : sealAssignments(options)) assign(assignment);
  for (const nccl::Assignment& assignment : absolutePathAssignments()) assign(assignment);
  handOn("HUSHRING_KEY_FILE", chosen.keyFile, JobKey::fromSettings(chosen));
  if (const std::string& path = chosen.aggregatorKeyFile; !path.empty()) {
    handOn("HUSHRING_AGGREGATOR_KEY_FILE", path, aggregator::admissionKey(path));
  }
  checkNamedFiles();
  configuredInterfaces();  // throws if NCCL's variables leave none
  nccl::warnOfVendorPlugin();
  for (const nccl::Assignment& assignment : nccl::ncclAssignments(options.collNet)) assign(assignment);
  for (const nccl::Assignment& assignment : nccl::ucxAssignments()) assign(assignment);
  for (const nccl::Assignment& assignment : mpiAssignments(options)) assign(assignment);
  noteExceptions();

  std::vector<char*> words(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) words[i] = const_cast<char*>(command[i].c_str());
  execvp(words[0], words.data());
  const int cause = errno;
  std::fprintf(stderr, "hushring: error: cannot run %s\n", describeFailure(command[0], cause).c_str());
  return cause == ENOENT ? kNotFound : kCannotExecute;
}

}  // namespace hushring::cli
