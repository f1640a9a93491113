#include "net/channel/workspace.h"

#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace hushring {
namespace {

// An extension has 64 MiB. Thousands of connections occur only in an all-to-all, where few are busy at once, so most of
// its slots are reserved slots.
constexpr size_t kExtensionSlots = 2048, kExtensionReservedSlots = kExtensionSlots / 4 * 3;

}  // namespace

Workspace::Workspace(Bytes staging, ThreadPool& helpers, Engine* deviceEngine, Exposure exposure, StagingGrowth growth,
                     DeviceStaging onDevice)
    : threadPool(helpers),
      pool(staging),
      host(staging, helpers, exposure),
      device(deviceEngine),
      devicePool(onDevice.memory.empty() ? nullptr : std::make_shared<DevicePool>(std::move(onDevice))),
      growth_(std::move(growth)) {}

Workspace::Workspace(const Workspace& first, Bytes staging, size_t stagingSlots, Pages pages)
    : threadPool(first.threadPool),
      pool(staging.last(stagingSlots * kStagingSlotBytes), staging.size() / kStagingSlotBytes - stagingSlots,
           kExtensionReservedSlots),
      host(staging, threadPool, first.host.exposure()),
      device(first.device),
      devicePool(first.devicePool),
      pages_(std::move(pages)) {}

// How many more connections fit. A new connection takes its slot before it drops its Reservation, so reading the
// reservations first can count it twice but cannot miss it.
size_t Workspace::room() {
  const size_t reservations = reservations_, free = pool.freeReservedSlots();
  return free - std::min(free, reservations);
}

Workspace::Reservation Workspace::reserve() {
  do {
    const std::lock_guard lock(mutex_);
    for (Workspace* each = this; each; each = each->next_.get()) {
      if (each->room() == 0) continue;
      ++each->reservations_;
      return Reservation(each);
    }
  } while (!growth_.onlyAhead && growTo(1));
  ++reservations_;
  return Reservation(this);
}

void Workspace::keepRoom() { growTo(std::max<size_t>(pool.reservedSlots() / 4, 1)); }

bool Workspace::growTo(size_t connections) {
  if (device && !growth_.pin) return false;
  const std::lock_guard growing(growing_);
  for (;;) {
    std::unique_lock lock(mutex_);
    Workspace* last = this;
    size_t found = room();
    for (; last->next_; last = last->next_.get()) found += last->next_->room();
    if (found >= connections) return true;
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
    const Bytes added = growth_.pin(kExtensionSlots);
    staging = {pool.memory().data(), added.data() + added.size()};
  } else {
    pages = mapPages(kExtensionSlots * kStagingSlotBytes, "staging");
    staging = bytesOf(pages).first(kExtensionSlots * kStagingSlotBytes);
  }
  return std::unique_ptr<Workspace>(new Workspace(*this, staging, kExtensionSlots, std::move(pages)));
}

}  // namespace hushring
