#include "base/crew.h"

#include <algorithm>
#include <chrono>

#include "base/thread.h"

namespace hushring {
namespace {

// Longer than the gaps in a busy stream, and about what it costs to sleep and be woken.
constexpr std::chrono::microseconds kSpin(50);

}  // namespace

Crew::Crew(unsigned helpers) {
  helpers_.reserve(helpers);
  try {
    while (helpers_.size() < helpers) helpers_.push_back(startThread("hushring-crew", [this] { serve(); }));
  } catch (...) {
    stop();
    throw;
  }
}

Crew::~Crew() { stop(); }

void Crew::stop() noexcept {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Crew::submit(Task& task, unsigned parts) noexcept {
  if (helpers_.empty()) {
    for (unsigned part = 0; part < parts; ++part) task.runPart(part);
    return;
  }
  std::unique_lock lock(mutex_);
  task.next_ = nullptr;
  task.parts_ = parts;
  task.claimed_ = 0;
  task.unfinished_.store(parts, std::memory_order_relaxed);
  if (last_) {
    last_->next_ = &task;
  } else {
    first_.store(&task, std::memory_order_relaxed);
  }
  last_ = &task;
  const unsigned wanted = std::min(parts, sleepers_);
  lock.unlock();
  for (unsigned i = 0; i < wanted; ++i) wake_.notify_one();
}

bool Crew::help() noexcept {
  if (!first_.load(std::memory_order_relaxed)) return false;
  std::unique_lock lock(mutex_);
  Task* task = first_.load(std::memory_order_relaxed);
  if (!task) return false;
  const unsigned part = task->claimed_++;
  if (task->claimed_ == task->parts_) unlink(*task);
  lock.unlock();
  task->runPart(part);
  task->unfinished_.fetch_sub(1, std::memory_order_release);
  return true;
}

void Crew::withdraw(Task& task) noexcept {
  if (task.finished()) return;
  {
    const std::lock_guard lock(mutex_);
    if (task.claimed_ < task.parts_) {
      unlink(task);
      task.unfinished_ -= task.parts_ - task.claimed_;
      task.claimed_ = task.parts_;
    }
  }
  while (!task.finished()) std::this_thread::yield();
}

void Crew::unlink(Task& task) noexcept {
  Task* before = nullptr;
  for (Task* queued = first_.load(std::memory_order_relaxed); queued != &task; queued = queued->next_) before = queued;
  if (before) {
    before->next_ = task.next_;
  } else {
    first_.store(task.next_, std::memory_order_relaxed);
  }
  if (last_ == &task) last_ = before;
}

void Crew::serve() noexcept {
  for (;;) {
    while (help()) continue;
    const auto until = std::chrono::steady_clock::now() + kSpin;
    while (!first_.load(std::memory_order_relaxed) && std::chrono::steady_clock::now() < until) cpuRelax();
    if (first_.load(std::memory_order_relaxed)) continue;

    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, [this] { return stopping_ || first_.load(std::memory_order_relaxed); });
    --sleepers_;
    if (stopping_) return;
  }
}

}  // namespace hushring
