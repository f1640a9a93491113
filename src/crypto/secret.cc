#include "crypto/secret.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include <bit>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/pages.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace hushring {
namespace {

// Secret memory is mapped in slabs, each cut into blocks of one power of two, and is kept for the next keys.
constexpr size_t kSlabBytes = 64 << 10;

struct FreeBlock {
  FreeBlock* next;
};

std::mutex blocksMutex;
std::array<FreeBlock*, std::bit_width(kSlabBytes)> freeBlocks;  // by the logarithm of their size
const int forkStatus =
    pthread_atfork([] { blocksMutex.lock(); }, [] { blocksMutex.unlock(); }, [] { blocksMutex.unlock(); });

size_t blockBytesFor(size_t bytes) { return std::bit_ceil(std::max(bytes, sizeof(FreeBlock))); }
FreeBlock*& freeListFor(size_t bytes) { return freeBlocks[std::countr_zero(blockBytesFor(bytes))]; }

}  // namespace

void leaveOutOfCoreDumps(const void* memory, size_t bytes) noexcept {
  const size_t intoPage = reinterpret_cast<uintptr_t>(memory) % pageBytes();
  madvise(static_cast<uint8_t*>(const_cast<void*>(memory)) - intoPage, intoPage + bytes, MADV_DONTDUMP);
}

void* allocateSecret(size_t bytes) {
  if (bytes > kSlabBytes || forkStatus != 0) throw std::bad_alloc();
  const std::lock_guard lock(blocksMutex);
  FreeBlock*& list = freeListFor(bytes);
  if (!list) {
    // mapPages would set MADV_DONTFORK, but a child needs this memory to run the destructors of what it inherits.
    void* const slab = mmap(nullptr, kSlabBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slab == MAP_FAILED) throw std::bad_alloc();
    leaveOutOfCoreDumps(slab, kSlabBytes);
#ifdef __SANITIZE_ADDRESS__
    __lsan_register_root_region(slab, kSlabBytes);  // keys in it own objects on the heap
#endif
    for (size_t end = kSlabBytes; end > 0;) {
      end -= blockBytesFor(bytes);
      list = new (static_cast<uint8_t*>(slab) + end) FreeBlock{list};
    }
  }
  void* const block = std::exchange(list, list->next);
  wipe(block, sizeof(FreeBlock));
  return block;
}

void freeSecret(void* memory, size_t bytes) noexcept {
  wipe(memory, bytes);
  const std::lock_guard lock(blocksMutex);
  FreeBlock*& list = freeListFor(bytes);
  list = new (memory) FreeBlock{list};
}

bool equalInConstantTime(ConstBytes a, ConstBytes b) noexcept {
  if (a.size() != b.size()) return false;
  uint64_t difference = 0;
  size_t i = 0;
  const auto compareBy = [&](auto unit) {
    for (auto other = unit; a.size() - i >= sizeof unit; i += sizeof unit) {
      std::memcpy(&unit, &a[i], sizeof unit);
      std::memcpy(&other, &b[i], sizeof unit);
      difference |= unit ^ other;
      asm("" : "+r"(difference));  // hidden from the optimiser, which could otherwise stop early
    }
  };
  compareBy(uint64_t());
  compareBy(uint8_t());
  return difference == 0;
}

// Calls the kernel each time, so there is no generator state for a forked child to repeat.
void fillRandom(Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t got = TEMP_FAILURE_RETRY(getrandom(bytes.data(), bytes.size(), 0));
    if (got < 0) throw Error(Error::kSystem, "cannot get random bytes: ", describeErrno());
    bytes = bytes.subspan(got);
  }
}

}  // namespace hushring
