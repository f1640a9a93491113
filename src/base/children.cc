#include "base/children.h"

#include <pthread.h>
#include <sys/socket.h>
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

template <class Open>
auto openedBetweenForks(const Open& open) {
  if (!guarded) return open();
  const std::lock_guard lock(registry().mutex);
  auto descriptors = open();
  for (const Descriptor& descriptor : descriptors) {
    if (const auto identity = descriptor ? identityOf(descriptor.get()) : std::nullopt) {
      registry().opened[descriptor.get()] = *identity;
    }
  }
  return descriptors;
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
  return std::move(openedBetweenForks([&] { return std::array{Descriptor(open())}; })[0]);
}

std::array<Descriptor, 2> socketPairKeptFromChildren(int type) {
  return openedBetweenForks([&] {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0) ends.fill(-1);
    return std::array{Descriptor(ends[0]), Descriptor(ends[1])};
  });
}

void closeAndForget(Descriptor descriptor) {
  if (!guarded) return;
  const std::lock_guard lock(registry().mutex);
  registry().opened.erase(descriptor.get());
  descriptor = {};
}

}  // namespace hushring
