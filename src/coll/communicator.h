// A confirmed group and the threads that make progress on it: any caller in wait or test, and a background thread.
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
  // True in a forked child, where the communicator belongs to the parent and must not be destroyed.
  bool inherited() const { return mark_.inherited(); }

  // Allocates scratch now, so that no plan that fits will allocate.
  void reserve(uint64_t scratchBytes, bool onDevice);

  // Call before the first masked allreduce, if hearSettings() says that there is an inner CollNet. See Dispatcher.
  void attach(const std::function<std::shared_ptr<Reducer>(Bytes pool)>& open);

  // Returns at once, and the operation goes on in the background. It throws only if the operation has not started.
  void start(Operation& operation);
  // Makes progress, unless another thread is doing so, and returns whether the operation has ended.
  bool test(const Operation& operation);
  void wait(const Operation& operation);
  // Start and wait, without waking the background thread.
  void run(Operation& operation);
  // A thread in wait calls the hook between its polls. Not to be set while any thread waits.
  void whileWaiting(std::function<void()> hook) { whileWaiting_ = std::move(hook); }

  // Returns once no operation is pending.
  void abort(const Error& cause);
  // Closes cleanly if nothing is pending, as Group::close does, and otherwise aborts. The destructor does it too.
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
  const uint64_t
      maskingLimit_;  // the most bytes of a block, or of a batch: so only a few epochs' keys are alive at once
  const uint64_t maskedBlockBytes_;
  Dispatcher dispatcher_;
  Planner planner_;
  std::function<void()> whileWaiting_;

  // Held by whichever thread is making progress. start() never waits for it.
  std::mutex driving_;
  std::exception_ptr fault_;        // stops all progress even if fail() runs out of memory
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
