// The guard's one thread, which serves every listener, handshake and connection of the process.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/thread.h"
#include "guard/core/stand_in.h"

namespace hushring::guard {

class Loop;

enum class Side : uintptr_t { kTcp, kStandIn };

// What another thread can wait for, in rising order. Each includes those before it.
enum class Request { kFreePorts, kSendAll, kCloseAll };

// Something that the loop serves. All of its functions run on the loop's thread.
class Source {
 public:
  virtual ~Source() = default;

  virtual void start() = 0;
  // Events are edge-triggered.
  virtual void onEvents(Side side, uint32_t events) = 0;
  // Called in the next turn after Loop::resume, and some fifty times a second after Loop::startTicking.
  virtual void advance() = 0;
  // Called in every turn while a thread waits, until it returns true.
  virtual bool serve(Request, bool /*first*/) { return true; }
  // After any of the others has thrown. It must not throw, and must finish the source or leave that to advance().
  virtual void fail(const Error& cause) = 0;

 private:
  friend Loop;
  bool finished_ = false;
  Source* finishedBefore_ = nullptr;  // a list that needs no allocation
};

// A stand-in's TCP socket and our end of its pair. Closing it resets the stand-in.
class Ends {
 public:
  Ends(std::shared_ptr<StandIn> standIn, Descriptor ours);
  Ends(Ends&& other) noexcept;
  ~Ends() { close(); }

  StandIn& standIn() const { return *standIn_; }
  int tcp() const { return tcp_; }
  int ours() const { return ours_.get(); }

  // Leaves the TCP socket to the stand-in, from which the program's thread may then take it.
  void leaveTcp();
  void closeOurs();
  void close();

 private:
  std::shared_ptr<StandIn> standIn_;
  int tcp_;
  Descriptor ours_;
};

class Loop {
 public:
  // Starts the thread at the first call, and at the first in a forked child. Needs lockStandIns().
  static Loop& start();
  // Waits until the sources have served the request. Safe in a signal handler, and in a child of vfork.
  static void await(Request request) noexcept;
  // For the loop's own thread.
  static Loop& get();
  // The loop's one T. Not thread_local, whose first use takes the loader's lock, which a constructor that waits for
  // this thread may hold.
  template <class T>
  static T& own() {
    static std::pair<const Loop*, T*> kept;
    if (kept.first != &get()) kept = {&get(), new T};
    return *kept.second;
  }

  // From any thread.
  void post(std::shared_ptr<Source> source);

  void add(std::shared_ptr<Source> source);
  // The source gets no more calls, and is dropped at the end of the turn.
  void finish(Source& source) noexcept;
  void resume(Source& source) { resumed_.push_back(&source); }
  void startTicking(Source& source) { ticking_.insert(&source); }
  void stopTicking(Source& source) { ticking_.erase(&source); }

  // Replaces any earlier watch, and reports what is ready already.
  void watch(int descriptor, Source& source, Side side, bool forWriting = false);
  static void unwatch(int descriptor) noexcept;

 private:
  Loop();
  [[noreturn]] void run();
  void turn();
  void wake() const noexcept;
  void takePosted();
  void serveRequests();
  template <class Call>
  void call(Source& source, Call function);

  const pid_t process_ = getpid();
  const ForkMark mark_;
  Descriptor epoll_, wakeUp_;
  std::vector<std::shared_ptr<Source>> posted_;  // under lockStandIns()
  std::map<Source*, std::shared_ptr<Source>> sources_;
  std::vector<Source*> resumed_, due_;
  std::set<Source*> ticking_;
  Source* lastFinished_ = nullptr;
  std::chrono::steady_clock::time_point nextTick_;

  // For each Request: how many have been made, and how many of those are served.
  struct Requests {
    std::atomic<uint64_t> made, served;
    uint64_t serving = 0;
    std::map<Source*, bool> remaining;  // with whether it has yet to be called
  };
  std::array<Requests, 3> requests_{};
  std::atomic<uint64_t> turns_ = 0;
};

}  // namespace hushring::guard
