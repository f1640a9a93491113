#include "base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"

namespace hushring {

size_t pageBytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

void Unmap::operator()(uint8_t* memory) const noexcept { munmap(memory, bytes); }

Pages mapPages(size_t bytes, std::string_view purpose) {
  const size_t rounded = roundUpToPages(bytes);
  void* const memory = mmap(nullptr, rounded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    throw Error(Error::kSystem, "cannot map ", bytes, " bytes of ", purpose, ": ", describeErrno());
  }
  for (const int advice : {MADV_DONTFORK, MADV_DONTDUMP}) madvise(memory, rounded, advice);
  return {static_cast<uint8_t*>(memory), {rounded}};
}

}  // namespace hushring
