#include "net/transport/locked_memory.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include "base/pages.h"

namespace hushring {

// Root in a user namespace shows CAP_IPC_LOCK and is not exempt, so this asks the kernel to lock more than the limit.
// That touches no page.
uint64_t lockableBytes() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return UINT64_MAX;
  const size_t bytes = roundUpToPages(limit.rlim_cur + 1);
  void* const memory = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return limit.rlim_cur;
  const Pages pages(static_cast<uint8_t*>(memory), {bytes});
  const bool readable = mprotect(memory, bytes, PROT_READ) == 0;  // or the lock fails for another reason
  return readable && mlock2(memory, bytes, MLOCK_ONFAULT) == 0 ? UINT64_MAX : limit.rlim_cur;
}

}  // namespace hushring
