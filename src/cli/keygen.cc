#include <sys/stat.h>

#include "base/file.h"
#include "base/log.h"
#include "cli/commands.h"
#include "crypto/job_key.h"

namespace hushring::cli {

int keygen(const std::string& path) {
  const JobKey key = JobKey::generate();
  if (path != "-") {
    key.write(path);
    logInfo("wrote ", path, ", key fingerprint ", hex(key.fingerprint()));
    return 0;
  }
  struct stat status{};
  if (fstat(STDOUT_FILENO, &status) == 0 && S_ISREG(status.st_mode) && (status.st_mode & (S_IRGRP | S_IROTH))) {
    logWarning("other users can read the file that the key goes to; `hushring keygen FILE` makes a private one");
  }
  writeAll(Descriptor(STDOUT_FILENO), key.line(), "standard output");
  return 0;
}

}  // namespace hushring::cli
