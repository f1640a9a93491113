#include "harness/native/allocations.h"

#include <cstdlib>
#include <new>
#include <utility>

namespace {

thread_local size_t allocations = 0;
thread_local bool refusing = false;

}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = refusing ? nullptr : std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

size_t hushring::testing::takeAllocationCount() { return std::exchange(allocations, 0); }
void hushring::testing::refuseAllocations(bool refuse) { refusing = refuse; }
