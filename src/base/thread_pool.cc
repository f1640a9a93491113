#include "base/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <mutex>

#include "base/thread.h"

namespace hushring {
namespace {

// How long an idle helper spins: longer than the gaps between the steps of a collective, because waking a helper costs
// the caller tens of microseconds in a virtual machine.
constexpr std::chrono::milliseconds kSpin(1);
constexpr int kSpinsBetweenYields = 64;

}  // namespace

void ThreadPool::SpinLock::lock() noexcept {
  for (int spins = 1; !try_lock(); ++spins) spins % kSpinsBetweenYields ? cpuRelax() : std::this_thread::yield();
}

ThreadPool::ThreadPool(unsigned helpers) : spinners_(static_cast<int>(helpers)) {
  sem_init(&wake_, 0, 0);
  helpers_.reserve(helpers);
  try {
    while (helpers_.size() < helpers) helpers_.push_back(startThread("hushring-pool", [this] { serve(); }));
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() noexcept {
  stopping_ = true;
  for (size_t i = 0; i < helpers_.size(); ++i) sem_post(&wake_);
  for (std::thread& helper : helpers_) helper.join();
  sem_destroy(&wake_);
}

void ThreadPool::enqueue(Task& task, unsigned parts, bool urgent) noexcept {
  if (helpers_.empty()) {
    for (unsigned part = 0; part < parts; ++part) task.runPart(part);
    return;
  }
  std::unique_lock lock(lock_);
  task.parts_ = parts;
  task.claimed_ = 0;
  task.unfinished_.store(parts, std::memory_order_relaxed);
  Task* const before = urgent ? lastUrgent_ : last_;
  task.next_ = before ? before->next_ : first_.load(std::memory_order_relaxed);
  if (before) {
    before->next_ = &task;
  } else {
    first_.store(&task, std::memory_order_relaxed);
  }
  if (!task.next_) last_ = &task;
  if (urgent) lastUrgent_ = &task;
  unclaimed_ += static_cast<int>(parts);
  const int wanted = std::clamp(unclaimed_ - spinners_, 0, sleepers_);
  sleepers_ -= wanted;
  spinners_ += wanted;
  lock.unlock();
  for (int i = 0; i < wanted; ++i) sem_post(&wake_);
}

bool ThreadPool::runOnePart(bool asHelper) noexcept {
  if (!first_.load(std::memory_order_relaxed)) return false;
  std::unique_lock lock(lock_, std::try_to_lock);
  Task* const task = lock ? first_.load(std::memory_order_relaxed) : nullptr;
  if (!task) return false;
  const unsigned part = task->claimed_++;
  if (task->claimed_ == task->parts_) unlink(*task);
  --unclaimed_;
  spinners_ -= asHelper;
  lock.unlock();
  task->runPart(part);
  spinners_ += asHelper;
  task->unfinished_.fetch_sub(1, std::memory_order_release);
  return true;
}

void ThreadPool::withdraw(Task& task) noexcept {
  if (task.finished()) return;
  {
    const std::lock_guard lock(lock_);
    if (task.claimed_ < task.parts_) {
      unlink(task);
      unclaimed_ -= static_cast<int>(task.parts_ - task.claimed_);
      task.unfinished_ -= task.parts_ - task.claimed_;
      task.claimed_ = task.parts_;
    }
  }
  while (!task.finished()) std::this_thread::yield();
}

void ThreadPool::unlink(Task& task) noexcept {
  Task* before = nullptr;
  for (Task* queued = first_.load(std::memory_order_relaxed); queued != &task; queued = queued->next_) before = queued;
  if (before) {
    before->next_ = task.next_;
  } else {
    first_.store(task.next_, std::memory_order_relaxed);
  }
  if (last_ == &task) last_ = before;
  if (lastUrgent_ == &task) lastUrgent_ = before;
}

void ThreadPool::serve() noexcept {
  auto lastWork = std::chrono::steady_clock::now();
  for (int spins = 1; !stopping_; ++spins) {
    if (runOnePart(true)) {
      lastWork = std::chrono::steady_clock::now();
      spins = 0;
    } else if (spins < kSpinsBetweenYields) {
      cpuRelax();
    } else if (spins = 0; std::chrono::steady_clock::now() - lastWork < kSpin) {
      std::this_thread::yield();
    } else if (std::unique_lock lock(lock_); unclaimed_ == 0) {
      --spinners_;
      ++sleepers_;
      lock.unlock();
      while (sem_wait(&wake_) != 0) continue;
      lastWork = std::chrono::steady_clock::now();
    }
  }
}

}  // namespace hushring
