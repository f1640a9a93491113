#include "base/counters.h"

#include <atomic>
#include <iterator>

namespace hushring {
namespace {

// A cache line each, since senders and receivers count from different threads.
struct alignas(64) PaddedCounter {
  std::atomic<uint64_t> value;
};
PaddedCounter counters[std::size(kCounterNames)];

}  // namespace

void count(Counter counter, uint64_t amount) noexcept {
  counters[static_cast<size_t>(counter)].value.fetch_add(amount, std::memory_order_relaxed);
}

uint64_t counted(Counter counter) noexcept { return counters[static_cast<size_t>(counter)].value; }

void resetCounters() noexcept {
  for (PaddedCounter& counter : counters) counter.value = 0;
}

}  // namespace hushring
