#include "kernels/escort/escort.h"

#include <algorithm>
#include <utility>

#include "base/counters.h"
#include "base/log.h"

namespace hushring::escort {

template <class Step>
void CommState::attempt(Step step) noexcept {
  try {
    step();
  } catch (...) {
    escort_.fail(currentError());
    const std::lock_guard lock(escort_.mutex_);
    if (EndSignal* const endSignal = std::exchange(endSignal_, nullptr)) {
      endSignal->release();
      endSignal->giveBack();
    }
    state_ = State::kIdle;
  }
}

// Tells the rescue that the launching thread is alive.
CommState::State CommState::heartbeat() {
  const std::lock_guard lock(escort_.mutex_);
  stuckTicks_ = 0;
  return state_;
}

void CommState::beforeLaunch(cudaStream_t stream) noexcept {
  attempt([&] {
    const State state = heartbeat();
    // A second worker would wait for the first, and hold up its hardware queue meanwhile.
    if (state == State::kGuarding) return;
    // A kernel that stays within the node can still depend on another communicator's late send.
    if (state == State::kIdle && escort_.users_ == 0) return;
    if (!event_) return;  // open() has failed the engine
    ncclStream_ = stream;
    if (const std::optional<uint64_t> capture = escort_.cuda_.captureOf(stream)) return forkInGraph(*capture);
    fork();
    launchWorker();
  });
}

void CommState::afterLaunch() noexcept {
  attempt([&] {
    const State state = heartbeat();
    if (state == State::kCapturing) return joinInGraph();
    if (state != State::kDismissed) return;
    state_ = State::kExposed;
    launchWorker();
  });
}

// Signals by a host function, because a stream write would block its hardware queue until NCCL's kernel ends.
void CommState::signalEnd() noexcept {
  attempt([&] {
    const State state = heartbeat();
    if (state == State::kIdle) return;
    // The proxies may have slept only because this thread had yet to post their work.
    if (state == State::kDismissed) launchWorker();
    escort_.cuda_.order(ncclStream_, signalStream_, event_);
    const cudaHostFn_t signal = [](void* endSignal) {
      static_cast<EndSignal*>(endSignal)->release();
      static_cast<EndSignal*>(endSignal)->giveBack();
    };
    // The host function may run before callOnHost returns, and the rescue needs the signal until then.
    endSignal_->share();
    escort_.cuda_.callOnHost(signalStream_, signal, endSignal_);
    const std::lock_guard lock(escort_.mutex_);
    std::exchange(endSignal_, nullptr)->giveBack();
    state_ = State::kIdle;
  });
}

// The worker gets the dependencies of NCCL's kernel and is submitted first, so no shared hardware queue can put it
// behind work that waits for that kernel.
void CommState::fork() {
  CudaCalls& cuda = escort_.cuda_;
  cuda.order(ncclStream_, workerStream_, event_);
  if (!escort_.everCaptured_) return;
  // After a graph, NCCL posts proxy work only when the stream gets here. Until then sleeping proxies are normal and
  // must not trigger a rescue, so count the workers whose turn has not come.
  cuda.order(ncclStream_, signalStream_, event_);
  ++unstarted_;
  cuda.callOnHost(signalStream_, [](void* commState) { --static_cast<CommState*>(commState)->unstarted_; }, this);
}

void CommState::launchWorker() {
  std::unique_lock lock(escort_.mutex_);
  EndSignal& endSignal = escort_.endSignals_.take();
  lock.unlock();
  try {
    escort_.cuda_.launchWorker(workerStream_, endSignal.word());
  } catch (...) {
    endSignal.giveBackUnused();
    throw;
  }
  count(Counter::kEscortLaunches);
  lock.lock();
  if (EndSignal* const dismissed = std::exchange(endSignal_, &endSignal)) dismissed->giveBack();
  state_ = State::kGuarding;
  stuckTicks_ = 0;
  lock.unlock();
  escort_.listener_();
}

void CommState::forkInGraph(uint64_t capture) {
  CudaCalls& cuda = escort_.cuda_;
  escort_.everCaptured_ = true;
  if (!graphEndSignal_) {
    const std::lock_guard lock(escort_.mutex_);
    graphEndSignal_ = &escort_.endSignals_.take();
  }
  // A stream stays in a capture until that ends, and cannot be in two.
  const auto usable = std::ranges::find_if(
      branches_, [&](cudaStream_t branch) { return cuda.captureOf(branch).value_or(capture) == capture; });
  branch_ = usable != branches_.end() ? *usable : branches_.emplace_back(cuda.addStream());
  cuda.order(ncclStream_, branch_, event_);
  cuda.launchWorker(branch_, graphEndSignal_->word());
  count(Counter::kEscortLaunches);
  state_ = State::kCapturing;
}

// Nothing runs during a capture, so these CUDA calls cannot block a kernel that is waiting for its proxy.
void CommState::joinInGraph() {
  escort_.cuda_.setInStream(ncclStream_, graphEndSignal_->word());
  escort_.cuda_.order(branch_, ncclStream_, event_);
  state_ = State::kIdle;
}

CommState& Escort::open(bool multiNode) {
  std::unique_lock lock(mutex_);
  const auto closed = std::ranges::find(commStates_, false, &CommState::open_);
  CommState& commState = closed != commStates_.end() ? *closed : commStates_.emplace_back(*this);
  commState.open_ = true;
  commState.multiNode_ = multiNode;
  ++openComms_;
  users_ += multiNode;
  lock.unlock();
  commState.attempt([&] {
    if (commState.event_) return;
    commState.workerStream_ = cuda_.addStream();
    commState.signalStream_ = cuda_.addStream();
    commState.event_ = cuda_.addEvent();
  });
  return commState;
}

void Escort::close(CommState& commState) noexcept {
  const std::lock_guard lock(mutex_);
  commState.open_ = false;
  --openComms_;
  users_ -= commState.multiNode_;
}

// The rescue breaks a deadlock: another thread's cudaFree holds the driver's lock and waits for a worker, so the
// launching thread cannot enqueue that worker's end signal. Once NCCL's proxies sleep, no launched kernel needs the
// worker, and it is safe to release it.
Escort::Inspection Escort::inspect() noexcept {
  Inspection found;
  const std::lock_guard lock(mutex_);
  for (CommState& commState : commStates_) {
    const CommState::State state = commState.state_;
    found.busy |= state != CommState::State::kIdle;
    if (state == CommState::State::kExposed) found.exposedTicks = std::max(found.exposedTicks, ++commState.stuckTicks_);
    if (state != CommState::State::kGuarding) continue;
    commState.stuckTicks_ = awakeProxies_ > 0 || commState.unstarted_ > 0 ? 0 : commState.stuckTicks_ + 1;
    if (commState.stuckTicks_ < kRescueTicks) continue;
    commState.endSignal_->release();
    commState.state_ = CommState::State::kDismissed;
    count(Counter::kRescues);
  }
  return found;
}

void Escort::fail(const Error& cause) noexcept {
  if (failed_.exchange(true)) return;
  try {
    const Error error(cause.kind(), "the device engine has failed: ", cause.what(),
                      ". HUSHRING_ENGINE=host avoids this");
    logFatal(error.what());
    cuda_.fail(error);
  } catch (...) {
    cuda_.fail(cause);
  }
}

}  // namespace hushring::escort
