#include "kernels/escort/escort.h"

#include <algorithm>
#include <utility>

#include "base/counters.h"
#include "base/log.h"
#include "kernels/escort/sizing.h"

namespace hushring::escort {
namespace {

// Any worker takes any job, so all together need no more blocks than the links can keep busy. With twice that as their
// budget the first stays whole, and each further one gets half of what is left.
constexpr unsigned kBudgetInWorkers = 2;

uint32_t load(uint32_t& word) { return std::atomic_ref(word).load(); }
uint64_t inNanoseconds(std::chrono::nanoseconds time) { return time.count(); }

}  // namespace

CommState::CommState(Escort& escort, CommWords& words, CommCounters* counters)
    : escort_(escort), words_(words), counters_(counters) {
  publishOperations();
}

uint32_t CommState::beforeLaunch(cudaStream_t stream) noexcept {
  // NCCL may launch a group as several kernels, and the later ones are as large as the first.
  if (const uint64_t bytes = expectedBytes_.exchange(0)) launchBytes_ = bytes;
  if (!wanted_) return kUnknownLaunch;
  const unsigned blocks = blocksForLaunch(launchBytes_, std::max(escort_.blocks(), 1U));
  try {
    const std::optional<uint64_t> capture = escort_.cuda_.captureOf(stream);
    if (!capture) return launchBeside(stream, blocks);
    if (escort_.policy_.inGraphs) forkInGraph(stream, *capture, blocks);
  } catch (...) {
    escort_.warnOfCurrentError();
  }
  return kUnknownLaunch;
}

uint32_t CommState::nextLaunch() noexcept {
  const uint32_t launch = ++numbered_;
  return launch != kUnknownLaunch ? launch : ++numbered_;
}

// Whether the worker of a launch after `begun` has come and gone.
bool CommState::leftBefore(uint32_t begun) const noexcept {
  const uint32_t status = load(words_.status);
  return status % 2 == 0 && comesAfter(status, goneStatus(begun));
}

// A worker waits in vain if its launch uses no network, or is blocked by a call that waits for that very worker. The
// time is not extended while it runs, since a brief wait can also end just because NCCL's proxy is slow.
std::chrono::milliseconds CommState::waitForLaunch() noexcept {
  const auto begun = static_cast<uint32_t>(std::atomic_ref(words_.launches.operations).load());
  const bool inVain = waitedInVain_.exchange(false) || leftBefore(begun);
  const auto now = std::chrono::steady_clock::now();
  if (inVain && now >= waryUntil_) waryUntil_ = now + Escort::kWaryTime;
  return now < waryUntil_ ? escort_.policy_.brief : escort_.policy_.forLaunch;
}

// All of this is submitted before NCCL's kernel, so no shared hardware queue can put the worker behind that kernel.
// The worker waits for a word and not for an event, so that the CPU can release it.
uint32_t CommState::launchBeside(cudaStream_t stream, unsigned blocks) {
  CudaCalls& cuda = escort_.cuda_;
  const uint32_t launch = nextLaunch();
  cuda.storeInStream(stream, words_.launches.reached, launch);
  newest_ = launch;
  escort_.listener_();
  cuda.awaitInStream(workerStream_, words_.launches.reached, launch);
  cuda.launchWorker(workerStream_,
                    {.words = &words_.launches,
                     .launch = launch,
                     .budget = kBudgetInWorkers * escort_.blocks(),
                     .lingerNanoseconds = inNanoseconds(escort_.policy_.linger),
                     .briefNanoseconds = inNanoseconds(waitForLaunch()),
                     .status = &words_.status,
                     .departed = &counters_->departed},
                    blocks);
  count(Counter::kEscortLaunches);
  return launch;
}

// NCCL runs a communicator's graphs one at a time, so they share their words.
void CommState::forkInGraph(cudaStream_t stream, uint64_t capture, unsigned blocks) {
  CudaCalls& cuda = escort_.cuda_;
  // A stream stays in a capture until that ends, and cannot be in two.
  const auto usable = std::ranges::find_if(
      branches_, [&](cudaStream_t branch) { return cuda.captureOf(branch).value_or(capture) == capture; });
  cudaStream_t branch = usable != branches_.end() ? *usable : branches_.emplace_back(cuda.addStream());
  cuda.storeInStream(stream, words_.graphEnded, 0);
  cuda.order(stream, branch, event_);
  trunk_ = stream, branch_ = branch;
  cuda.launchWorker(branch,
                    {.end = &words_.graphEnded,
                     .budget = kBudgetInWorkers * escort_.blocks(),
                     .lingerNanoseconds = inNanoseconds(escort_.policy_.linger),
                     .status = &words_.graphStatus,
                     .departed = &counters_->graphDeparted},
                    blocks);
  count(Counter::kEscortLaunches);
}

// Nothing runs during a capture, so these CUDA calls cannot block a kernel that is waiting for its proxy.
void CommState::afterLaunch() noexcept {
  cudaStream_t branch = std::exchange(branch_, nullptr);
  if (!branch) return;
  try {
    escort_.cuda_.storeInStream(trunk_, words_.graphEnded, 1);
    escort_.cuda_.order(branch, trunk_, event_);
  } catch (...) {
    escort_.warnOfCurrentError();
  }
}

void CommState::operationStarts(uint32_t launch) noexcept {
  const std::lock_guard lock(operationsMutex_);
  if (launch != kUnknownLaunch && leftBefore(operations_.begun())) waitedInVain_ = true;
  operations_.start(launch);
  publishOperations();
}

void CommState::operationStops(uint32_t launch) noexcept {
  const std::lock_guard lock(operationsMutex_);
  operations_.stop(launch);
  publishOperations();
}

void CommState::allOperationsStop() noexcept {
  const std::lock_guard lock(operationsMutex_);
  operations_.stopAll();
  publishOperations();
}

// The worker polls this cache line, so it is written only when that says something new.
void CommState::publishOperations() noexcept {
  const std::atomic_ref published(words_.launches.operations);
  const uint64_t word = operations_.word();
  if (published.load(std::memory_order_relaxed) != word) published.store(word, std::memory_order_release);
}

Presence CommState::presence() const noexcept {
  const uint32_t status = load(words_.status);
  if (status % 2 != 0 || load(words_.graphStatus) % 2 != 0) return Presence::kRunning;
  return status == goneStatus(newest_) ? Presence::kNone : Presence::kQueued;
}

// Acts as if a later launch had been reached: every wait ends, and every worker yields. A marker may then lower the
// word again, which only gives the workers that are still queued their turns back.
void CommState::dismissWorkers() noexcept {
  const uint32_t later = nextLaunch();
  const std::atomic_ref reached(words_.launches.reached);
  for (uint32_t now = reached; comesAfter(later, now) && !reached.compare_exchange_weak(now, later);) continue;
  lastReached_ = later;
}

CommState& Escort::open(uint64_t commId, bool multiNode) {
  std::unique_lock lock(mutex_);
  const auto closed = std::ranges::find(commStates_, false, &CommState::open_);
  const size_t next = commStates_.size();
  if (closed == commStates_.end() && next == words_.size()) {
    throw Error(Error::kSystem, "a GPU has room for ", next, " communicators with workers");
  }
  CommState& commState =
      closed != commStates_.end() ? *closed : commStates_.emplace_back(*this, words_[next], counters_ + next);
  commState.open_ = true;
  lock.unlock();
  try {
    if (!commState.workerStream_) commState.workerStream_ = cuda_.addStream();
    if (!commState.event_) commState.event_ = cuda_.addEvent();
  } catch (...) {
    close(commState);
    throw;
  }
  lock.lock();
  commState.id_ = commId;
  commState.multiNode_ = multiNode;
  review();
  return commState;
}

void Escort::close(CommState& commState) noexcept {
  commState.allOperationsStop();
  const std::lock_guard lock(mutex_);
  commState.dismissWorkers();
  commState.open_ = commState.multiNode_ = commState.wanted_ = false;
  commState.id_ = 0;
}

void Escort::add(const Use& use) {
  const std::lock_guard lock(mutex_);
  Link& link = links_[use.interface];
  ++usesByComm_[use.commId];
  link = {link.uses + 1, use.rate};
  review();
}

void Escort::drop(const Use& use) noexcept {
  const std::lock_guard lock(mutex_);
  if (const auto link = links_.find(use.interface); --link->second.uses == 0) links_.erase(link);
  if (const auto comm = usesByComm_.find(use.commId); --comm->second == 0) usesByComm_.erase(comm);
  review();
}

void Escort::review() noexcept {
  double rate = 0;
  unsigned blocks = 0;
  for (const auto& [interface, link] : links_) {
    rate += link.rate;
    if (link.rate == 0) blocks = policy_.blocksForUnknownLink;
  }
  blocks_ = rate > 0 ? std::max(blocks, blocksForLinks(rate, policy_.cipher, policy_.multiprocessors)) : blocks;
  for (CommState& each : commStates_) {
    each.wanted_ = each.open_ && (each.multiNode_ ? !usesByComm_.empty() : usesByComm_.contains(each.id_));
  }
}

Presence Escort::presence() noexcept {
  if (cuda_.sweeper() == Presence::kRunning) return Presence::kRunning;
  Presence best = Presence::kNone;
  const std::lock_guard lock(mutex_);
  for (const CommState& commState : commStates_) best = std::max(best, commState.presence());
  return best;
}

bool Escort::tick() noexcept {
  const uint64_t posted = cuda_.activity().posted;
  const std::lock_guard lock(mutex_);
  bool waiting = false, moving = std::exchange(lastPosted_, posted) != posted;
  for (CommState& each : commStates_) {
    const uint32_t reached = load(each.words_.launches.reached);
    const bool waits = comesAfter(each.newest_, reached), moves = std::exchange(each.lastReached_, reached) != reached;
    each.stuckTicks_ = waits && !moves ? each.stuckTicks_ + 1 : 0;
    waiting |= waits;
    moving |= moves;
  }
  stuckTicks_ = waiting && !moving ? stuckTicks_ + 1 : 0;
  for (CommState& each : commStates_) {
    if (each.stuckTicks_ >= (stuckTicks_ >= kGpuStuckTicks ? kGpuStuckTicks : kCommStuckTicks)) each.dismissWorkers();
  }
  return waiting;
}

void Escort::warnOfCurrentError() noexcept {
  if (warned_.exchange(true)) return;
  try {
    logWarning("one of NCCL's kernels has no worker, and may be slow: ", currentError().what());
  } catch (...) {
    warned_ = false;
  }
}

void Escort::fail(const Error& cause) noexcept {
  const bool first = !failed_.exchange(true);
  try {
    const Error error(cause.kind(), "the device engine has failed: ", cause.what(),
                      ". HUSHRING_ENGINE=host avoids this");
    if (first) logFatal(error.what());
    cuda_.fail(error);
  } catch (...) {
    cuda_.fail(cause);
  }
}

}  // namespace hushring::escort
