// A confirmed group and the threads that move it: any caller that waits or tests, and one in the background.
#pragma once

#include <condition_variable>

#include "coll/run/dispatcher.h"

namespace hushring {

// Safe from any thread. Collectives are ordered by their starts, which every rank must make in one order. The first
// failure is final: it ends every pending operation, on every rank, and every later one.
class Communicator {
 public:
  struct Options {
    // These two must be the same on every rank.
    unsigned concurrency = 1;  // see Dispatcher
    uint64_t sliceBytes = 64 << 20;
    // The caller tests without pause while anything is pending, so the background thread need only watch the peers.
    bool polledByCaller = false;
  };

  // Blocks until every rank has confirmed the table. `gpu` is null without a device engine.
  Communicator(Identity identity, LocalMember local, const MemberTable& table, Workspace& workspace, GpuMemory* gpu,
               const Options& options);
  ~Communicator();

  uint32_t rank() const { return group_.rank(); }
  uint32_t ranks() const { return group_.ranks(); }
  const Layout& layout() const { return group_.layout(); }
  Algorithm algorithm() const { return group_.algorithm(); }
  const HearSettings& hearSettings() const { return group_.hearSettings(); }
  // For an allreduce's Call. The group's settings decide whether it is masked at all, and whether it is verified.
  Masking masking(const Call& call, const hear::Options& options) const {
    return hear::maskingFor(call, options, hearSettings(), layout());
  }
  Planner& planner() { return planner_; }
  // In a forked child it is the parent's, and must not be destroyed.
  bool inherited() const { return mark_.inherited(); }

  // Gets scratch now, so that no plan that fits will allocate.
  void reserve(uint64_t scratchBytes, bool onDevice);

  // Before the first masked allreduce, if the terms say that there is an inner CollNet. See Dispatcher.
  void attach(const std::function<std::shared_ptr<Reducer>(Bytes pool)>& open);

  // Returns at once, and the operation goes on in the background. It throws only if the operation has not started.
  void start(Operation& operation);
  // Moves things on, unless another thread is doing so, and returns whether the operation has ended.
  bool test(const Operation& operation);
  void wait(const Operation& operation);
  // Start and wait, without waking the background thread.
  void run(Operation& operation);

  // Returns once no operation is pending.
  void abort(const Error& cause);
  // Takes leave of the other ranks if nothing is pending, as Group::close does, and otherwise aborts. The destructor
  // does it too.
  void close();

 private:
  std::string confirm();
  void submit(Operation& operation);
  void tryToAdvance() noexcept;
  void takeSubmitted();
  void fail(const Error& error);
  void wakeBackground();
  void serve();

  const ForkMark mark_;
  const bool polledByCaller_;
  Group group_;
  const uint64_t maskedBlockBytes_;
  Dispatcher dispatcher_;
  Planner planner_;

  // Held by whichever thread is moving things. A start never waits for it.
  std::mutex driving_;
  std::exception_ptr fault_;        // so that nothing goes on if memory runs out in failing
  std::atomic<bool> busy_ = false;  // something may be pending
  std::atomic<int> waiters_ = 0;

  std::mutex mutex_;
  Operation::Queue submitted_;
  std::optional<Error> failure_;
  std::condition_variable wake_;
  bool asleep_ = false, stopping_ = false;
  std::atomic<bool> anySubmitted_ = false, failed_ = false;
  std::atomic<uint64_t> starts_ = 0;
  std::thread background_;
};

}  // namespace hushring
