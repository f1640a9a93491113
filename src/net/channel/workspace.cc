#include "net/channel/workspace.h"

#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace hushring {
namespace {

// 64 MiB. Connections come in thousands only for an all-to-all, where few are busy at once, so most staging slots are
// homes.
constexpr size_t kExtensionStagingSlots = 2048, kExtensionHomes = kExtensionStagingSlots / 4 * 3;

}  // namespace

Workspace::Workspace(Bytes staging, ThreadPool& helpers, Engine* deviceEngine, Exposure exposure, StagingGrowth growth)
    : threadPool(helpers),
      pool(staging),
      host(staging, helpers, exposure),
      device(deviceEngine),
      growth_(std::move(growth)) {}

Workspace::Workspace(const Workspace& first, Bytes staging, size_t stagingSlots, Pages pages)
    : threadPool(first.threadPool),
      pool(staging.last(stagingSlots * kStagingSlotBytes), staging.size() / kStagingSlotBytes - stagingSlots,
           kExtensionHomes),
      host(staging, threadPool, first.host.exposure()),
      device(first.device),
      pages_(std::move(pages)) {}

// A home counts twice from when its connection takes it until the vacancy ends, so the promises are read first.
size_t Workspace::room() {
  const size_t promised = promised_, free = pool.freeHomes();
  return free - std::min(free, promised);
}

Workspace::Vacancy Workspace::vacancy() {
  do {
    const std::lock_guard lock(mutex_);
    for (Workspace* each = this; each; each = each->next_.get()) {
      if (each->room() == 0) continue;
      ++each->promised_;
      return Vacancy(each);
    }
  } while (!growth_.onlyAhead && growTo(1));
  ++promised_;
  return Vacancy(this);
}

void Workspace::keepRoom() { growTo(std::max<size_t>(pool.homes() / 4, 1)); }

bool Workspace::growTo(size_t homes) {
  if (device && !growth_.pin) return false;
  const std::lock_guard growing(growing_);
  for (;;) {
    std::unique_lock lock(mutex_);
    Workspace* last = this;
    size_t found = room();
    for (; last->next_; last = last->next_.get()) found += last->next_->room();
    if (found >= homes) return true;
    lock.unlock();
    try {
      std::unique_ptr<Workspace> extension = makeExtension();
      lock.lock();
      last->next_ = std::move(extension);
    } catch (const Error& error) {
      if (!std::exchange(warned_, true)) logWarning("the staging pool cannot grow: ", error.what());
      return false;
    }
  }
}

std::unique_ptr<Workspace> Workspace::makeExtension() {
  Pages pages;
  Bytes staging;
  if (device) {
    const Bytes added = growth_.pin(kExtensionStagingSlots);
    staging = {pool.memory().data(), added.data() + added.size()};
  } else {
    pages = mapPages(kExtensionStagingSlots * kStagingSlotBytes, "staging");
    staging = bytesOf(pages).first(kExtensionStagingSlots * kStagingSlotBytes);
  }
  return std::unique_ptr<Workspace>(new Workspace(*this, staging, kExtensionStagingSlots, std::move(pages)));
}

}  // namespace hushring
