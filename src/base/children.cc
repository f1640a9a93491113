#include "base/children.h"

#include <pthread.h>
#include <sys/stat.h>

#include <atomic>
#include <map>
#include <mutex>

namespace hushring {
namespace {

using Identity = std::pair<dev_t, ino_t>;

struct Registry {
  std::mutex mutex;  // held across fork(), so that no fork falls between an open and its entry
  // Entries stay after their descriptors close. The device and inode show whether the number has been reused since.
  std::map<int, Identity> opened;
};

std::atomic<Registry*> guarded;  // never destroyed

Registry& registry() { return *guarded; }

std::optional<Identity> identityOf(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return std::nullopt;
  return Identity{status.st_dev, status.st_ino};
}

void closeInChild() {
  for (const auto& [descriptor, identity] : registry().opened) {
    if (identityOf(descriptor) == identity) close(descriptor);
  }
  registry().mutex.unlock();
}

}  // namespace

void guardAgainstForks() {
  static const int status = [] {
    guarded = new Registry;
    return pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); }, closeInChild);
  }();
  if (status != 0) throw std::bad_alloc();
}

Descriptor keptFromChildren(const std::function<int()>& open) {
  if (!guarded) return Descriptor(open());
  const std::lock_guard lock(registry().mutex);
  Descriptor descriptor(open());
  if (const auto identity = descriptor ? identityOf(descriptor.get()) : std::nullopt) {
    registry().opened[descriptor.get()] = *identity;
  }
  return descriptor;
}

void closeAndForget(Descriptor descriptor) {
  if (!guarded) return;
  const std::lock_guard lock(registry().mutex);
  registry().opened.erase(descriptor.get());
  descriptor = {};
}

}  // namespace hushring
