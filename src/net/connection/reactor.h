// The one background thread of the network: it answers handshakes and keeps connections alive while their owners are
// busy elsewhere. Payload never passes through it.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "base/file.h"
#include "net/connection/lingering.h"

namespace hushring {

using Milliseconds = std::chrono::milliseconds;

class Reactor {
 public:
  // Handlers run under lock(), and may end any watch, their own included.
  struct Handlers {
    std::function<void()> onReadable;
    // Called at least once a period. `elapsed` leaves out time for which the whole process was stopped.
    std::function<void(Milliseconds elapsed)> onTick;
    Milliseconds period = Milliseconds::max();
  };

  // While it lives, the handlers are called. It must end before the descriptor is closed.
  class Watch {
   public:
    Watch(Reactor& reactor, int descriptor, Handlers handlers);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

    // Stops and resumes onReadable.
    void mute() noexcept;
    void unmute();

   private:
    Reactor& reactor_;
    int descriptor_;
    uint64_t id_ = 0;
  };

  Reactor();
  ~Reactor();

  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }
  Lingering& lingering() { return lingering_; }

 private:
  using Clock = std::chrono::steady_clock;

  void run();
  void tick();
  int millisecondsToTick() const;
  void listenTo(int descriptor, uint64_t id);
  void wake() noexcept;

  Descriptor epoll_, wakeup_;
  std::recursive_mutex mutex_;
  std::map<uint64_t, std::shared_ptr<const Handlers>> watches_;
  uint64_t lastId_ = 0;
  Milliseconds period_ = Milliseconds::max();  // the shortest of the watches'
  Clock::time_point lastTick_;
  bool stopping_ = false;
  Lingering lingering_{mutex_};  // its connections have watches
  std::thread thread_;
};

}  // namespace hushring
