// Helper threads that seal, open and move bytes beside the thread that drives a connection.
#pragma once

#include <semaphore.h>

#include <atomic>
#include <thread>
#include <vector>

namespace hushring {

// Work in parts that may run at once. Its owner polls finished(); nobody waits inside a part.
class Task {
 public:
  bool finished() const noexcept { return unfinished_.load(std::memory_order_acquire) == 0; }

 protected:
  ~Task() = default;

 private:
  friend class ThreadPool;
  virtual void runPart(unsigned part) noexcept = 0;

  Task* next_ = nullptr;
  unsigned parts_ = 0, claimed_ = 0;
  std::atomic<unsigned> unfinished_ = 0;
};

// Helpers spin briefly for the next task and then sleep, so an idle thread pool costs nothing. Nothing here allocates.
class ThreadPool {
 public:
  explicit ThreadPool(unsigned helpers);
  ~ThreadPool();

  unsigned helpers() const { return helpers_.size(); }
  // A caller that runs a part of the pool's work advances no connection meanwhile, and so starves the helpers. That
  // pays only while it is at least a third of all the threads.
  bool callerHelps() const { return helpers() <= 2; }
  // How many threads work on a task.
  unsigned width() const { return helpers() + callerHelps(); }

  // The task must be finished, and must live until it is finished again. With no helpers it runs here and now.
  void submit(Task& task, unsigned parts) noexcept { enqueue(task, parts, false); }
  // The same for one part, which overtakes all that were submitted the ordinary way. For sockets: a link that stands
  // still loses time for good, whereas the cipher can catch up.
  void submitUrgent(Task& task) noexcept { enqueue(task, 1, true); }
  // Runs one waiting part on the calling thread, if there is one.
  bool help() noexcept { return runOnePart(false); }
  // Drops the parts that have not started and waits for those that have.
  void withdraw(Task& task) noexcept;

 private:
  // The lock is held only briefly, and putting a waiter to sleep would cost more than running a part.
  class SpinLock {
   public:
    void lock() noexcept;
    bool try_lock() noexcept {
      return !held_.load(std::memory_order_relaxed) && !held_.exchange(true, std::memory_order_acquire);
    }
    void unlock() noexcept { held_.store(false, std::memory_order_release); }

   private:
    std::atomic<bool> held_ = false;
  };

  void enqueue(Task& task, unsigned parts, bool urgent) noexcept;
  bool runOnePart(bool asHelper) noexcept;
  void serve() noexcept;
  void stop() noexcept;
  void unlink(Task& task) noexcept;

  SpinLock lock_;
  std::atomic<Task*> first_ = nullptr;            // written under the lock, and watched without it
  Task *last_ = nullptr, *lastUrgent_ = nullptr;  // the urgent tasks are the front of the one queue
  int unclaimed_ = 0, sleepers_ = 0;
  std::atomic<int> spinners_ = 0;  // helpers that are awake, or being woken, and have no part
  std::atomic<bool> stopping_ = false;
  sem_t wake_{};
  std::vector<std::thread> helpers_;
};

}  // namespace hushring
