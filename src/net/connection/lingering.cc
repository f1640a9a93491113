#include "net/connection/lingering.h"

#include <atomic>
#include <cstdlib>
#include <optional>
#include <set>
#include <thread>

#include "base/awake_timer.h"
#include "base/log.h"
#include "base/thread.h"

namespace hushring {
namespace {

using namespace std::chrono_literals;

// Never destroyed. A forked child makes its own, since its parent's connections are not its to end.
struct Process {
  const ForkMark mark;
  std::atomic<bool> failed = false;
  std::mutex mutex;
  std::set<Lingering*> all;
};

std::atomic<Process*> latest;

Process* thisProcess() noexcept {
  Process* const process = latest;
  return process && !process->mark.inherited() ? process : nullptr;
}

Process& beginProcess() {
  for (Process* known = latest;;) {
    if (known && !known->mark.inherited()) return *known;
    auto fresh = std::make_unique<Process>();
    if (!latest.compare_exchange_strong(known, fresh.get())) continue;
    on_exit([](int status, void*) { status != 0 ? Lingering::noteFailure() : void(); }, nullptr);
    return *fresh.release();
  }
}

// Polls with back-off, because no event signals a TCP acknowledgement.
template <class Pending>
void pollWhile(Pending pending) {
  for (std::chrono::microseconds nap = 50us; pending(); nap = std::min<decltype(nap)>(nap + nap / 4, 10ms)) {
    std::this_thread::sleep_for(nap);
  }
}

// Not an exit handler, since the program's own handlers and destructors may still communicate.
[[gnu::destructor]] void atUnloading() { Lingering::finishProcess(); }

}  // namespace

Lingering::Lingering(std::recursive_mutex& reactorsLock) : mutex_(reactorsLock) {
  Process& process = beginProcess();
  const std::lock_guard lock(process.mutex);
  process.all.insert(this);
}

Lingering::~Lingering() {
  if (Process* process = thisProcess()) {
    const std::lock_guard lock(process->mutex);
    process->all.erase(this);
  }
}

void Lingering::keep(std::unique_ptr<Connection> connection, const void* owner) {
  const std::lock_guard lock(mutex_);
  Connection* const key = connection.get();
  entries_.emplace(key, Entry{std::move(connection), owner});
}

void Lingering::release(Connection& connection) noexcept {
  const std::lock_guard lock(mutex_);
  entries_.find(&connection)->second.released = true;
  connection.leave();
  review(connection);
}

void Lingering::review(Connection& connection) noexcept {
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.find(&connection);
  if (entry != entries_.end() && entry->second.released && !connection.lingers()) entries_.erase(entry);
}

void Lingering::await(const void* owner) noexcept {
  pollWhile([&] {
    const std::lock_guard lock(mutex_);
    bool pending = false;
    std::erase_if(entries_, [&](const auto& each) {
      if (each.second.owner != owner || !each.second.released) return false;
      const bool lingers = each.first->lingers();
      pending |= lingers;
      return !lingers;
    });
    return pending;
  });
}

void Lingering::noteFailure() noexcept {
  if (Process* process = thisProcess()) process->failed = true;
}

void Lingering::finishProcess() noexcept {
  Process* const process = thisProcess();
  if (!process) return;
  std::optional<AwakeTimer> timer;
  pollWhile([&] {
    const std::lock_guard lock(process->mutex);
    bool pending = false;
    for (Lingering* each : process->all) {
      const std::lock_guard reactorsLock(each->mutex_);
      for (const auto& [connection, entry] : each->entries_) {
        connection->leave();
        if (!connection->lingers()) continue;
        pending = true;
        if (!timer) timer.emplace(connection->timeout());
      }
    }
    if (!pending || !timer || !timer->expired() || !process->failed) return pending;
    logWarning("exiting after a failure, though a peer has not taken all that was sent within HUSHRING_TIMEOUT");
    return false;
  });
}

}  // namespace hushring
