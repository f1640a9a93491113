// Helper threads that seal, open and move bytes beside the thread that drives a connection.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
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
  friend class Crew;
  virtual void runPart(unsigned part) noexcept = 0;

  Task* next_ = nullptr;
  unsigned parts_ = 0, claimed_ = 0;
  std::atomic<unsigned> unfinished_ = 0;
};

// Helpers spin briefly for the next task and then sleep, so an idle crew costs nothing. Nothing here allocates.
class Crew {
 public:
  explicit Crew(unsigned helpers);
  ~Crew();

  unsigned helpers() const { return helpers_.size(); }

  // The task must be finished, and must live until it is finished again. With no helpers it runs here and now.
  void submit(Task& task, unsigned parts) noexcept;
  // Runs one waiting part on the calling thread, if there is one.
  bool help() noexcept;
  // Drops the parts that have not started and waits for those that have.
  void withdraw(Task& task) noexcept;

 private:
  void serve() noexcept;
  void stop() noexcept;
  void unlink(Task& task) noexcept;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<Task*> first_ = nullptr;  // written under the mutex, and watched without it
  Task* last_ = nullptr;
  unsigned sleepers_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace hushring
