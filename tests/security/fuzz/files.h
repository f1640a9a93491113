// A file in memory, for parsers that take a path.
#pragma once

#include <sys/mman.h>
#include <sys/stat.h>

#include "base/file.h"
#include "security/fuzz/input.h"

namespace hushring::fuzz {

class MemoryFile {
 public:
  MemoryFile() { fchmod(file_.get(), 0600); }

  std::string path() const { return concat("/proc/self/fd/", file_.get()); }
  const MemoryFile& fill(ConstBytes contents) const {
    replaceFile(path(), asText(contents));
    return *this;
  }

 private:
  Descriptor file_{memfd_create("fuzz", MFD_CLOEXEC)};
};

}  // namespace hushring::fuzz
