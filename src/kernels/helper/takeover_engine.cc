#include "kernels/helper/takeover_engine.h"

#include <numeric>

#include "base/counters.h"
#include "base/log.h"

namespace hushring::helper {
namespace {

// Less says nothing about a job's speed, whatever its share.
constexpr uint64_t kBytesWorthWarning = 64 << 20;

struct BothKeys final : Engine::Key {
  BothKeys(std::unique_ptr<Key> onDevice, std::unique_ptr<Key> onHost)
      : device(std::move(onDevice)), host(std::move(onHost)) {}

  const std::unique_ptr<Key> device, host;
};

const Engine::Key* deviceKeyOf(const Engine::Key* key) {
  return key ? static_cast<const BothKeys*>(key)->device.get() : nullptr;
}

}  // namespace

TakeoverEngine::TakeoverEngine(DeviceEngine& device, CopyHelper& helper, Options options)
    : device_(device),
      options_(std::move(options)),
      runner_(helper, options_.slotOf),
      requests_(device.tickets()),
      free_(requests_.size()) {
  std::iota(free_.rbegin(), free_.rend(), 0);
  queue_.reserve(requests_.size());
  thread_ = startThread("hushring copy", [this] { serve(); });
}

TakeoverEngine::~TakeoverEngine() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  queued_.notify_one();
  thread_.join();
}

std::unique_ptr<Engine::Key> TakeoverEngine::prepare(const TrafficKey& key) {
  return std::make_unique<BothKeys>(device_.prepare(key), runner_.prepare(key));
}

std::unique_ptr<Engine::Key> TakeoverEngine::prepare(const hear::Keys& keys) {
  return std::make_unique<BothKeys>(device_.prepare(keys), runner_.prepare(keys));
}

// Work is offered to the workers even while they are absent, since a job in the mailbox is what calls the sweeper.
template <class Post>
std::optional<Engine::Ticket> TakeoverEngine::begin(const Work& work, const Key* key, Post post) {
  const std::lock_guard lock(mutex_);
  if (free_.empty()) return std::nullopt;
  const std::optional<Ticket> onDevice = post();
  // Only a worker makes room in the mailbox, or frees a key slot.
  if (!onDevice && (options_.presence() == Presence::kRunning || !runner_.reaches(work))) return std::nullopt;
  const Ticket ticket = free_.back();
  free_.pop_back();
  requests_[ticket] = {work, key ? static_cast<const BothKeys*>(key)->host.get() : nullptr, onDevice, Clock::now()};
  if (!onDevice) enqueue(ticket);
  return ticket;
}

std::optional<Engine::Ticket> TakeoverEngine::start(Operation operation, const Key& key, const Chunk& chunk,
                                                    unsigned ways) {
  return begin(CipherWork{operation, chunk}, &key,
               [&] { return device_.start(operation, *deviceKeyOf(&key), chunk, ways); });
}

std::optional<Engine::Ticket> TakeoverEngine::compute(const Arithmetic& arithmetic) {
  return begin(arithmetic, nullptr, [&] { return device_.compute(arithmetic); });
}

std::optional<Engine::Ticket> TakeoverEngine::start(const hear::Pass& pass, const Key* keys) {
  return begin(pass, keys, [&] { return device_.start(pass, deviceKeyOf(keys)); });
}

Engine::Outcome TakeoverEngine::poll(Ticket ticket) {
  const Request& request = requests_[ticket];
  if (request.onDevice) {
    const Outcome outcome = device_.poll(*request.onDevice);
    outcome == Outcome::kPending ? takeOverIfDue(ticket) : end(ticket);
    return outcome;
  }
  device_.throwIfFailed();
  const std::lock_guard lock(mutex_);
  if (request.outcome != Outcome::kPending) free_.push_back(ticket);
  return request.outcome;
}

void TakeoverEngine::takeOverIfDue(Ticket ticket) {
  Request& request = requests_[ticket];
  const Clock::time_point now = Clock::now();
  if (now - request.posted < Patience::kBrief && !workersAbsent_.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(mutex_);
  const bool due = patience_.exhausted(request.posted, now, device_.activity().claimed, options_.presence());
  workersAbsent_ = patience_.workersAbsent();
  if (!due || !request.onDevice) return;
  if (!runner_.reaches(request.work)) {
    if (!request.unreachable) request.unreachable.emplace(options_.timeout);
    if (!request.unreachable->expired()) return;
    count(Counter::kStalls);
    return options_.fail({Error::kSystem, "no worker runs, and a job's buffer is outside the registered memory"});
  }
  if (!device_.recall(*request.onDevice)) return;
  request.onDevice.reset();
  patience_.noteTakeover(now);
  workersAbsent_ = true;
  enqueue(ticket);
}

void TakeoverEngine::enqueue(Ticket ticket) {
  queue_.push_back(ticket);
  queued_.notify_one();
}

void TakeoverEngine::end(Ticket ticket) noexcept {
  const std::lock_guard lock(mutex_);
  free_.push_back(ticket);
}

// A helper that does not answer is killed, so the wait is bounded.
bool TakeoverEngine::cancel(Ticket ticket) noexcept {
  if (const std::optional<Ticket> onDevice = requests_[ticket].onDevice) {
    const bool stopped = device_.cancel(*onDevice);
    end(ticket);
    return stopped;
  }
  std::unique_lock lock(mutex_);
  std::erase(queue_, ticket);
  if (running_ == ticket) stopRunning_ = true;
  ran_.wait(lock, [&] { return running_ != ticket; });
  free_.push_back(ticket);
  return true;
}

void TakeoverEngine::serve() {
  for (std::unique_lock lock(mutex_);;) {
    queued_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    Request& request = requests_[running_.emplace(queue_.front())];
    queue_.erase(queue_.begin());
    stopRunning_ = false;
    lock.unlock();
    Outcome outcome = Outcome::kPending;
    try {
      outcome = runner_.run(request.work, request.hostKey, stopRunning_);
    } catch (...) {
      options_.fail(currentError());
    }
    warnIfBusy();
    lock.lock();
    request.outcome = outcome;
    running_.reset();
    ran_.notify_all();
  }
}

void TakeoverEngine::warnIfBusy() {
  using enum Counter;
  const uint64_t helped = counted(kHelperBytes);
  const uint64_t all = counted(kSealedBytesDevice) + counted(kOpenedBytesDevice) + 2 * counted(kMaskedBytes);
  if (helped < kBytesWorthWarning || helped < all / 100 || std::exchange(warned_, true)) return;
  logWarning("over 1% of the GPU's traffic goes through the copy helper, which is slow, because no worker could run; ",
             "see helper_bytes in the counters. HUSHRING_ENGINE=host may be faster for this job");
}

}  // namespace hushring::helper
