#include "base/file.h"
#include "cli/commands.h"
#include "crypto/job_key.h"

namespace hushring::cli {

int pubkey(const std::optional<std::string>& path) {
  const JobKey key = !path ? JobKey::fromSettings(settings()) : JobKey::read(*path == "-" ? "/dev/stdin" : *path);
  writeAll(Descriptor(STDOUT_FILENO), asBytes(formatPublicKey(key.publicKey()) + '\n'), "standard output");
  return 0;
}

}  // namespace hushring::cli
