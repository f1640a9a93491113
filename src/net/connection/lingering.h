// Keeps a reactor's connections open after their owners have closed them, and holds up the process's exit, until the
// peers have all that was sent. The kernel alone gives up on a closed socket within minutes.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <mutex>

namespace hushring {

// Safe from any thread.
class Lingering {
 public:
  // Called under the reactor's lock.
  class Connection {
   public:
    virtual ~Connection() = default;

    // Tells the peer that nothing more will come, unless that has been done.
    virtual void leave() noexcept = 0;
    // After that: whether the peer still lacks something, and may yet get it.
    virtual bool lingers() noexcept = 0;
    virtual std::chrono::milliseconds timeout() const = 0;
  };

  explicit Lingering(std::recursive_mutex& reactorsLock);
  Lingering(const Lingering&) = delete;
  ~Lingering();

  // `owner` is only compared, in await.
  void keep(std::unique_ptr<Connection> connection, const void* owner);
  // The connection leaves, and is destroyed once it no longer lingers.
  void release(Connection& connection) noexcept;
  // Destroys the connection if that time has come.
  void review(Connection& connection) noexcept;
  // Blocks until none of the connections that this owner has released is left.
  void await(const void* owner) noexcept;

  // After a failure, as after a non-zero status, the process's exit waits for one time-out at most.
  static void noteFailure() noexcept;
  // Every connection of this process leaves, and is waited for. It runs by itself, after all exit handlers.
  static void finishProcess() noexcept;

 private:
  struct Entry {
    std::unique_ptr<Connection> connection;
    const void* owner;
    bool released = false;
  };

  std::recursive_mutex& mutex_;
  std::map<Connection*, Entry> entries_;
};

}  // namespace hushring
