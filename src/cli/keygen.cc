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

JobKey importKey() {
  if (isatty(STDIN_FILENO))
    throw Error(Error::kUsage, "--stdin needs a pipe or a file, since a terminal would show the key");
  const std::string source = "standard input";
  SecretBytes<4096> given;
  return JobKey::import(ConstBytes(given).first(readAll(Descriptor(dup(STDIN_FILENO)), given, source)), source);
}

}  // namespace

int keygen(const std::string& path, bool imported) {
  const JobKey key = imported ? importKey() : JobKey::generate();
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
