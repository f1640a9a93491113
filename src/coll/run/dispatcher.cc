#include "coll/run/dispatcher.h"

#include <bit>

#include "base/counters.h"
#include "base/log.h"
#include "base/serial.h"
#include "coll/aggregator/client.h"

namespace hushring {
namespace {

constexpr Milliseconds kBetweenChecks(10);

}  // namespace

Dispatcher::Dispatcher(Group& group, unsigned concurrency) : group_(group), tree_(group) {
  for (unsigned i = 0; i < std::clamp<unsigned>(concurrency, 1, kCollectiveLanes); ++i) {
    runners_.emplace_back(group, kFirstCollectiveLane + i);
  }
}

void Dispatcher::startMasking(uint64_t blockBytes, uint64_t limit) {
  const Secret groupKey = tree_.shareFreshSecret();
  const std::chrono::microseconds toReducers = aggregator::join(group_, groupKey, runners_.size());
  // The measured time decides only how many blocks travel together, and so no bit of a result.
  const LinkCost link = group_.network().link(group_.interface());
  const double roundTrip = std::max<double>(2 * link.latency, std::max(toReducers, tree_.roundTrip()).count());
  const uint64_t bytesInFlight = tree_.greatest(static_cast<uint64_t>(std::min(1e3 * link.rate * roundTrip, 1e12)));
  const uint32_t batchBlocks = hear::batchBlocksFor(bytesInFlight, blockBytes, limit);
  logInfo("masked allreduces have blocks of ", blockBytes, " bytes, in batches of ", batchBlocks);
  for (unsigned i = 0; i < runners_.size(); ++i) {
    runners_[i].masker = std::make_unique<hear::Masker>(group_, i, groupKey, blockBytes, batchBlocks);
  }
}

void Dispatcher::attach(const std::function<std::shared_ptr<Reducer>(Bytes pool)>& open) {
  for (unsigned i = 0; i < runners_.size(); ++i) {
    group_.attach(0, kFirstCollectiveLane + i, open(runners_[i].masker->codewordPool()));
  }
}

void Dispatcher::reserve(uint64_t scratchBytes, bool onDevice) {
  for (Runner& runner : runners_) runner.executor.reserve(scratchBytes, onDevice);
}

void Dispatcher::add(Operation& operation) noexcept {
  ++pending_;
  (operation.kind == Operation::Kind::kCollective ? collectives_ : arrivals_).push(operation);
}

void Dispatcher::advance() {
  sortArrivals();
  for (Transfers* transfers : busy_) advance(*transfers);
  std::erase_if(busy_,
                [](const Transfers* transfers) { return !transfers->waiting.first && !transfers->posted.first; });
  advanceTagged();
  advanceCollectives();
  checkNowAndThen();
}

// An operation is always in some queue, so that fail() finds it whatever throws.
void Dispatcher::sortArrivals() {
  while (const Operation* operation = arrivals_.first) {
    const uint16_t lane = operation->route.lane;
    if (operation->tag ? untaggedLanes_[lane] : matchers_.contains(lane)) {
      throw Error(Error::kUsage, "lane ", lane, " was given messages both with and without tags");
    }
    if (operation->tag) {
      Matcher& matcher = matchers_.try_emplace(lane, group_, lane).first->second;
      matcher.add(arrivals_.pop());
      continue;
    }
    untaggedLanes_[lane] = true;
    Transfers& transfers = transfers_[{operation->kind, operation->route}];
    busy_.reserve(std::bit_ceil(transfers_.size()));  // so that only a new route allocates
    if (!transfers.waiting.first && !transfers.posted.first) busy_.push_back(&transfers);
    transfers.waiting.push(arrivals_.pop());
  }
}

void Dispatcher::advance(Transfers& transfers) {
  while (const Operation* operation = transfers.waiting.first) {
    if (operation->ready && !operation->ready()) break;
    if (!transfers.pipe) {  // only now, since a connection that is begun must be polled until it is up
      const Route route = operation->route;
      transfers.pipe = operation->kind == Operation::Kind::kSend ? &group_.to(route) : &group_.from(route);
    }
    if (!transfers.pipe->post(operation->message)) break;
    transfers.posted.push(transfers.waiting.pop());
  }
  while (transfers.posted.first) {
    const std::optional<uint64_t> bytes = transfers.pipe->poll();
    if (!bytes) break;
    transfers.posted.first->bytes = *bytes;
    finish(transfers.posted.pop(), std::nullopt);
  }
}

void Dispatcher::advanceTagged() {
  for (auto& [lane, matcher] : matchers_) matcher.advance(taggedEnded_);
  while (taggedEnded_.first) finish(taggedEnded_.pop(), std::nullopt);
}

void Dispatcher::advanceCollectives() {
  while (const Operation* operation = collectives_.first) {
    Runner& runner = runners_[begun_ % runners_.size()];
    if (runner.operation || (operation->ready && !operation->ready())) break;
    runner.operation = &collectives_.pop();
    runner.sequence = takeSerial(begun_, "collectives");
    runner.slice = 0;
    beginSlice(runner);
  }
  for (Runner& runner : runners_) {
    if (!runner.operation || !advance(runner)) continue;
    count(Counter::kCollectives);
    if (runner.operation->program->call.masking.fallback) count(Counter::kMaskFallbacks);
    finish(*std::exchange(runner.operation, nullptr), std::nullopt);
  }
}

bool Dispatcher::advance(Runner& runner) {
  const Program& program = *runner.operation->program;
  if (program.call.masking.format) return runner.masker->advance();
  if (!runner.executor.advance()) return false;
  if (runner.slice++ == program.slices) return true;
  beginSlice(runner);
  return false;
}

void Dispatcher::beginSlice(Runner& runner) {
  const Program& program = *runner.operation->program;
  CallBuffers buffers = runner.operation->buffers;
  const auto tag = static_cast<uint32_t>(program.hash + runner.sequence);
  if (program.call.masking.format) return runner.masker->begin(program, buffers, tag);
  if (runner.slice > 0) {
    buffers.input += runner.slice * program.sliceBytes;
    buffers.output += runner.slice * program.sliceBytes;
  }
  runner.executor.begin(runner.slice < program.slices ? program.plans.front() : program.plans.back(), program.call,
                        buffers, tag);
}

void Dispatcher::checkNowAndThen() {
  const Group::Clock::time_point now = Group::Clock::now();
  if (now < nextCheck_) return;
  nextCheck_ = now + kBetweenChecks;

  const Runner* oldest = nullptr;
  for (const Runner& runner : runners_) {
    if (runner.operation && (!oldest || runner.sequence < oldest->sequence)) oldest = &runner;
  }
  const bool waiting = oldest && oldestAtLastCheck_ == oldest->sequence;
  oldestAtLastCheck_ = oldest ? std::optional(oldest->sequence) : std::nullopt;
  tree_.compare(waiting ? std::optional(CallSummary::of(oldest->operation->program->call, oldest->sequence))
                        : std::nullopt);
  group_.checkPeers(oldest != nullptr);
}

void Dispatcher::finish(Operation& operation, const std::optional<Error>& error) {
  --pending_;
  operation.error = error;
  operation.pending_.store(false, std::memory_order_release);
}

Error Dispatcher::fail(const Error& error) {
  Error cause = group_.fail(error);
  const auto drain = [&](Queue& queue) {
    while (queue.first) finish(queue.pop(), cause);
  };
  for (Runner& runner : runners_) {
    runner.executor.halt();
    if (runner.masker) runner.masker->halt();
    if (runner.operation) finish(*std::exchange(runner.operation, nullptr), cause);
  }
  for (auto& [key, transfers] : transfers_) {
    drain(transfers.posted);
    drain(transfers.waiting);
  }
  while (taggedEnded_.first) finish(taggedEnded_.pop(), std::nullopt);  // these were through before the failure
  for (auto& [lane, matcher] : matchers_) matcher.abandon(taggedEnded_);
  drain(taggedEnded_);
  drain(arrivals_);
  drain(collectives_);
  return cause;
}

void Dispatcher::leave() {
  tree_.leave(begun_);
  group_.close();  // while the tree's buffers, which its receives point to, are still there
}

}  // namespace hushring
