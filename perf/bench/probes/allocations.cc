#include "probes/allocations.h"

#include <atomic>
#include <cerrno>
#include <cstddef>

namespace {

std::atomic<uint64_t> ofProcess;
thread_local uint64_t ofThread;

void* counted(void* memory) {
  ++ofProcess;
  ++ofThread;
  return memory;
}

}  // namespace

uint64_t hushring::perf::allocationsOfProcess() { return ofProcess; }
uint64_t hushring::perf::allocationsOfThisThread() { return ofThread; }

// NOLINTBEGIN(bugprone-reserved-identifier): glibc's own names for its allocator
extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);

void* malloc(size_t bytes) noexcept { return counted(__libc_malloc(bytes)); }
void* calloc(size_t count, size_t bytes) noexcept { return counted(__libc_calloc(count, bytes)); }
void* realloc(void* old, size_t bytes) noexcept { return counted(__libc_realloc(old, bytes)); }
void* memalign(size_t alignment, size_t bytes) noexcept { return counted(__libc_memalign(alignment, bytes)); }
void* aligned_alloc(size_t alignment, size_t bytes) noexcept { return memalign(alignment, bytes); }
int posix_memalign(void** memory, size_t alignment, size_t bytes) noexcept {
  *memory = memalign(alignment, bytes);
  return *memory ? 0 : ENOMEM;
}
}
// NOLINTEND(bugprone-reserved-identifier)
