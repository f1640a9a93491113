#include <sys/stat.h>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "cli/commands.h"
#include "crypto/job_key.h"

namespace hushring::cli {
namespace {

// The shell has made the file of `keygen >FILE` by its umask. Some file systems accept a new mode and ignore it.
void makeOutputPrivate() {
  const auto openToOthers = [] {
    struct stat status{};
    return fstat(STDOUT_FILENO, &status) == 0 && S_ISREG(status.st_mode) && (status.st_mode & (S_IRWXG | S_IRWXO));
  };
  if (!openToOthers()) return;
  if (fchmod(STDOUT_FILENO, S_IRUSR | S_IWUSR) == 0 && !openToOthers()) return;
  throw Error(Error::kUsage, "other users can open the file that the key would go to, and its mode cannot be changed");
}

}  // namespace

int keygen(const std::string& path) {
  const JobKey key = JobKey::generate();
  if (path != "-") {
    key.write(path);
    logInfo("wrote ", path, ", key fingerprint ", hex(key.fingerprint()));
    return 0;
  }
  makeOutputPrivate();
  writeAll(Descriptor(STDOUT_FILENO), key.line(), "standard output");
  return 0;
}

}  // namespace hushring::cli
