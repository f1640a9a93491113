#include "kernels/device_engine.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <numeric>
#include <thread>
#include <utility>

#include "kernels/key_table.h"
#include "kernels/pinned_staging.h"

namespace hushring {
namespace {

constexpr size_t kMinStagingSlots = 4;
constexpr size_t kSpareKeys = 16;
constexpr std::chrono::nanoseconds kSweeperLinger = std::chrono::microseconds(200);
// The mailbox holds at least this many waiting jobs, many times what the widest worker can run at once.
constexpr size_t kMinQueuedJobs = 256;
// About as many blocks as saturate a PCIe 5 link in both directions: see docs/internals/kernels.md.
constexpr unsigned kMaxDefaultBlocks = 20;
// How long cancel() waits. A started job takes microseconds, but the GPU may be time-sliced with another process.
constexpr auto kCancelLimit = std::chrono::seconds(5);
// A group moves this much in one round trip to memory, so a smaller job would be no sooner done.
constexpr size_t kMinArithmeticJobBytes = 16 << 10;
constexpr size_t kMaxArithmeticJobs = 64;
// One block does this much well within kCancelLimit.
constexpr size_t kMaxArithmeticBytes = 256 << 20;

size_t stagingSlotsOf(size_t poolBytes) {
  if (poolBytes < kMinStagingSlots * kStagingSlotBytes) {
    throw Error(Error::kUsage, "the device engine needs a pool of at least ", kMinStagingSlots * kStagingSlotBytes,
                " bytes, not ", poolBytes);
  }
  return std::min(poolBytes / kStagingSlotBytes, PinnedStaging::kMaxStagingSlots);
}

unsigned defaultBlocks(int device) {
  int multiprocessors = 0;
  checkCuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device), "counting SMs");
  return std::clamp<unsigned>(multiprocessors / 8, 1, kMaxDefaultBlocks);
}

// Shares a chunk's segments evenly among so many jobs, and fills each in turn.
auto sharesOf(const Chunk& chunk, uint32_t jobs, Job::Kind kind) {
  std::array<uint16_t, 2 * kMaxChunkSegments> slots{};  // padded, so that every job can copy a whole list
  std::memcpy(slots.data(), chunk.stagingSlots.data(), sizeof chunk.stagingSlots);
  return [&chunk, jobs, kind, slots, segments = chunk.segments(), first = 0U](Job& job, uint32_t index) mutable {
    const uint32_t end = segments * (index + 1) / jobs;
    job.plain = chunk.plain + first * kSegmentBytes;
    job.message = chunk.message;
    job.bytes = (end == segments ? chunk.bytes : end * kSegmentBytes) - first * kSegmentBytes;
    job.position = (chunk.firstSegment + first) | (end == segments && chunk.endsMessage ? kLastSegmentBit : 0);
    job.kind = kind;
    job.stagedOnDevice = chunk.stagedOnDevice;
    job.cancelled = 0;
    std::memcpy(job.stagingSlots, &slots[std::exchange(first, end)], sizeof job.stagingSlots);
  };
}

Job jobFor(const Arithmetic& part, const Formula& formula) {
  return {.plain = part.to,
          .bytes = static_cast<uint32_t>(part.bytes),
          .kind = Job::kArithmetic,
          .operands = {part.left, part.kind == Arithmetic::Kind::kCombine ? part.right : part.left, formula}};
}

Job jobFor(const hear::Pass& part) {
  constexpr Job::Kind kKinds[] = {Job::kFindExponents, Job::kMask, Job::kUnmask};
  Job job{.plain = part.plain,
          .message = part.operation,
          .bytes = static_cast<uint32_t>(part.count),
          .position = static_cast<uint32_t>(part.first / hear::kBlockCodewords),
          .kind = kKinds[static_cast<unsigned>(part.kind)],
          .pass = {part.codewords, part.tags, {part.exponents}, PackedFormat(part.format), part.contributor}};
  if (part.format.scheme == hear::Scheme::kFixedPoint) job.pass.exponent = part.format.exponent;
  return job;
}

}  // namespace

struct DeviceEngine::State {
  // Takes a key slot only when first used, so that prepare() never has to wait for a wipe job.
  struct DeviceKey final : Key {
    DeviceKey(State& owner, const TrafficKey& traffic) : state(owner), key(traffic) {}
    ~DeviceKey() override {
      const std::lock_guard lock(state.mutex);
      --state.liveKeys;
      if (slot) state.releaseKeySlot(*slot);
    }

    State& state;
    const TrafficKey key;
    mutable std::optional<uint16_t> slot;  // under the mutex
  };

  struct HearKeys final : Key {
    std::unique_ptr<Key> mask, hash;
  };

  struct KeySlotUse {
    const DeviceKey* key = nullptr;
    unsigned tickets = 0;  // outstanding tickets that use the key
  };

  struct SweeperWords {
    uint32_t sweeping, status;
  };

  // What a ticket stands for.
  struct Request {
    uint64_t firstJob = 0, endJob = 0;
    std::optional<uint16_t> key, hashKey;
  };

  State(int ordinal, size_t poolBytes, unsigned width)
      : device(ordinal),
        blocks(width ? width : defaultBlocks(device)),
        stagingSlots(stagingSlotsOf(poolBytes)),
        staging(device, stagingSlots),
        faults(allocatePinned<uint32_t>(stagingSlots)),
        sweeper(allocatePinned<SweeperWords>(1)),
        claims(allocateOnDevice<Claims>(1)),
        departed(allocateOnDevice<uint32_t>(1)),
        mailbox(keySlots() + kMinQueuedJobs),
        keys(keySlots(), mailbox),
        keySlotUses(keySlots()),
        mostKeys(keySlots()),
        requests(stagingSlots),
        freeTickets(stagingSlots) {
    std::iota(freeTickets.rbegin(), freeTickets.rend(), 0);
    memory = {.faults = faults.get(), .staging = staging.onDevice(), .claims = claims.get()};
    mailbox.describe(memory);
    keys.describe(memory);
  }

  // Two keys for each connection, which needs four staging slots.
  size_t keySlots() const { return stagingSlots / 4 * 2 + kSpareKeys; }

  void check(const Chunk& chunk) const {
    if (chunk.bytes == 0 || chunk.segments() > kMaxChunkSegments) {
      throw Error(Error::kInternal, "a chunk of ", chunk.bytes, " bytes is outside the engine's limits");
    }
    const uint16_t highest = std::ranges::max(std::span(chunk.stagingSlots).first(chunk.segments()));
    if (highest >= (chunk.stagedOnDevice ? deviceSlots : staging.end())) {
      throw Error(Error::kInternal, "staging slot ", highest, " is outside staging");
    }
  }

  // The number of jobs into which `bytes` of arithmetic or of codewords are split.
  size_t jobsFor(size_t bytes) const {
    if (bytes > kMaxArithmeticBytes) {
      throw Error(Error::kUsage, "the device engine computes at most ", kMaxArithmeticBytes, " bytes at once, not ",
                  bytes);
    }
    return std::min(
        {divideRoundingUp(bytes, kMinArithmeticJobBytes), size_t{blocks} * kGroupsPerBlock, kMaxArithmeticJobs});
  }

  // The methods from here to endTicket need the mutex. A key's destructor can neither wait nor fail, so the ring always
  // keeps room for one wipe job for each key slot.
  bool hasRoom(size_t jobs) { return !freeTickets.empty() && mailbox.hasRoom(jobs + keys.size()); }

  std::optional<uint16_t> slotOf(const Key& key) {
    const auto& ours = static_cast<const DeviceKey&>(key);
    if (ours.slot) return ours.slot;
    ours.slot = keys.take(ours.key);
    if (ours.slot) {
      keySlotUses[*ours.slot].key = &ours;
      ++slotsTaken;
    }
    return ours.slot;
  }

  void releaseKeySlot(uint16_t slot) {
    std::exchange(keySlotUses[slot].key, nullptr)->slot.reset();
    --slotsTaken;
    keys.release(slot);
    posting.notify_one();
  }

  // With more keys than key slots, evicts idle keys round-robin. A few slots are kept free, so that one has been wiped
  // by the time it is needed.
  void keepSlotsFree() {
    if (liveKeys <= keys.size()) return;
    for (size_t looked = 0; looked < keys.size() && slotsTaken + kSpareKeys > keys.size(); ++looked) {
      nextToEvict = (nextToEvict + 1) % keys.size();
      if (keySlotUses[nextToEvict].key && keySlotUses[nextToEvict].tickets == 0) releaseKeySlot(nextToEvict);
    }
  }

  Ticket post(std::span<const Job> jobs, std::optional<uint16_t> key = {}, std::optional<uint16_t> hashKey = {}) {
    return post(jobs.size(), key, hashKey, [&](Job& entry, size_t i) {
      entry = jobs[i];
      if (hashKey) entry.pass.hashKey = *hashKey;
    });
  }

  // `fill` makes each job in the ring, all but its ticket and key.
  template <class Fill>
  Ticket post(size_t jobs, std::optional<uint16_t> key, std::optional<uint16_t> hashKey, Fill&& fill) {
    const uint16_t ticket = freeTickets.back(), keySlot = key.value_or(0);
    const bool cached = key && keys.isCached(*key);
    freeTickets.pop_back();
    for (const std::optional<uint16_t> slot : {key, hashKey}) {
      if (slot) ++keySlotUses[*slot].tickets;
    }
    faults[ticket] = 0;
    requests[ticket] = {mailbox.posted(), mailbox.posted() + jobs, key, hashKey};
    mailbox.post(jobs, [&](Job& entry, size_t i) {
      fill(entry, i);
      entry.ticket = ticket;
      entry.key = keySlot;
      entry.keyIsCached = cached;
    });
    posting.notify_one();  // no system call unless a thread sleeps
    return ticket;
  }

  void endTicket(Ticket ticket) {
    for (const std::optional<uint16_t> slot : {requests[ticket].key, requests[ticket].hashKey}) {
      if (slot) --keySlotUses[*slot].tickets;
    }
    freeTickets.push_back(ticket);
  }

  void throwIfFailed() const {
    if (failed.load(std::memory_order_acquire) && failure) throw Error(*failure);
  }

  const int device;
  const unsigned blocks;
  const size_t stagingSlots;
  PinnedStaging staging;
  const PinnedMemory<uint32_t> faults;
  const PinnedMemory<SweeperWords> sweeper;
  const DeviceMemory<Claims> claims;
  const DeviceMemory<uint32_t> departed;  // the sweeper's
  std::atomic<uint32_t> sweepers = 0;     // launched so far
  const Error stuck{Error::kCuda, "GPU ", device,
                    " did not finish a job that it had started"};  // cancel cannot allocate
  WorkerMemory memory{};
  size_t deviceSlots = 0;

  std::mutex mutex;  // for what follows; never held across a CUDA call or a wait
  Mailbox mailbox;
  KeyTable keys;
  std::vector<KeySlotUse> keySlotUses;  // for each slot
  size_t mostKeys, liveKeys = 0, slotsTaken = 0, nextToEvict = 0;
  // One for each staging slot, since a chunk takes at least one. A ticket's holder may read its own without the mutex.
  std::vector<Request> requests;
  std::vector<uint16_t> freeTickets;
  std::condition_variable posting;
  bool woken = false;
  std::chrono::seconds cancelLimit = kCancelLimit;
  std::optional<Error> failure;  // constant once `failed` is set
  std::atomic<bool> failed = false;
};

DeviceEngine::DeviceEngine(int device, size_t poolBytes, unsigned blocks, Bytes deviceStaging) {
  const RelaxedCaptureGuard relaxed;
  const CudaDeviceGuard onDevice(device);
  checkCuda(loadWorkerKernel(), "loading the worker kernel");
  state_ = std::make_unique<State>(device, poolBytes, blocks);
  state_->memory.deviceStaging = deviceStaging.data();
  state_->deviceSlots = deviceStaging.size() / kStagingSlotBytes;

  // The first launch may load code or grow the context, and so wait for the whole device. Let that be now.
  const CudaStream stream = makeUrgentStream();
  checkCuda(cudaMemsetAsync(state_->claims.get(), 0, sizeof(Claims), stream.get()), "clearing the worker's state");
  checkCuda(cudaMemsetAsync(state_->departed.get(), 0, sizeof(uint32_t), stream.get()), "clearing the worker's state");
  launchWorker(stream.get(), WorkerExit{}, width());
  checkCuda(cudaStreamSynchronize(stream.get()), "running the worker");
}

DeviceEngine::~DeviceEngine() {
  try {
    const RelaxedCaptureGuard relaxed;
    const CudaDeviceGuard onDevice(state_->device);
    state_.reset();
  } catch (const std::exception&) {
    state_.reset();  // the runtime is unloading, but the host's copies of keys can still be wiped
  }
}

std::unique_ptr<Engine::Key> DeviceEngine::prepare(const TrafficKey& key) {
  State& s = *state_;
  const std::lock_guard lock(s.mutex);
  if (s.liveKeys == s.mostKeys) {
    throw Error(Error::kSystem, "GPU ", s.device, " has room for ", s.mostKeys, " keys; raise HUSHRING_POOL_BYTES");
  }
  auto prepared = std::make_unique<State::DeviceKey>(s, key);
  ++s.liveKeys;
  return prepared;
}

std::optional<Engine::Ticket> DeviceEngine::start(Operation operation, const Key& key, const Chunk& chunk,
                                                  unsigned ways) {
  State& s = *state_;
  s.throwIfFailed();
  s.check(chunk);
  const uint32_t segments = chunk.segments();
  const uint32_t count = std::min(std::clamp(ways, 1U, segments) * kGroupsPerBlock, segments);
  const Job::Kind kind = cipherJob(static_cast<const State::DeviceKey&>(key).key.cipher, operation);

  const std::lock_guard lock(s.mutex);
  if (!s.hasRoom(count)) return std::nullopt;
  s.keepSlotsFree();
  const std::optional<uint16_t> slot = s.slotOf(key);
  if (!slot) return std::nullopt;
  return s.post(count, slot, {}, sharesOf(chunk, count, kind));
}

std::optional<Engine::Ticket> DeviceEngine::compute(const Arithmetic& arithmetic) {
  State& s = *state_;
  s.throwIfFailed();
  arithmetic.check();
  if (Formula::of(arithmetic).isForHear()) throw Error(Error::kInternal, "only the host combines what HEAR sends");
  const size_t count = s.jobsFor(arithmetic.bytes);
  const Formula formula = Formula::of(arithmetic);
  std::array<Job, kMaxArithmeticJobs> jobs;
  for (size_t i = 0; i < count; ++i) jobs[i] = jobFor(arithmetic.part(i, count), formula);

  const std::lock_guard lock(s.mutex);
  if (!s.hasRoom(count)) return std::nullopt;
  return s.post(std::span(jobs).first(count));
}

std::unique_ptr<Engine::Key> DeviceEngine::prepare(const hear::Keys& keys) {
  auto prepared = std::make_unique<State::HearKeys>();
  prepared->mask = prepare(keys.mask);
  prepared->hash = prepare(keys.hash);
  return prepared;
}

std::optional<Engine::Ticket> DeviceEngine::start(const hear::Pass& pass, const Key* keys) {
  State& s = *state_;
  s.throwIfFailed();
  pass.check(keys != nullptr);
  static_assert(kMinArithmeticJobBytes >= hear::Pass::kGrainBytes, "no part may be empty");
  const size_t count = s.jobsFor(pass.format.codewordBytes(pass.count));
  std::array<Job, kMaxArithmeticJobs> jobs;
  for (size_t i = 0; i < count; ++i) jobs[i] = jobFor(pass.part(i, count));

  const std::lock_guard lock(s.mutex);
  if (!s.hasRoom(count)) return std::nullopt;
  // poll() marks a finished ticket's key as cached, so attach the keys only if the jobs will really expand them.
  if (count == 0 || pass.kind == hear::Pass::Kind::kFindExponents) return s.post(std::span(jobs).first(count));
  const auto& ours = static_cast<const State::HearKeys&>(*keys);
  s.keepSlotsFree();
  const std::optional<uint16_t> mask = s.slotOf(*ours.mask), hash = s.slotOf(*ours.hash);
  if (!mask || !hash) return std::nullopt;
  return s.post(std::span(jobs).first(count), mask, hash);
}

Engine::Outcome DeviceEngine::poll(Ticket ticket) {
  State& s = *state_;
  s.throwIfFailed();
  const State::Request request = s.requests[ticket];
  if (!s.mailbox.haveFinished(request.firstJob, request.endJob)) return Outcome::kPending;
  const uint32_t fault = s.faults[ticket];
  const Outcome outcome = fault == 0 ? Outcome::kDone : fault == kRefusedFault ? Outcome::kRefused : Outcome::kForged;
  const std::lock_guard lock(s.mutex);
  if (request.key) s.keys.noteCached(*request.key);
  s.endTicket(ticket);
  return outcome;
}

bool DeviceEngine::cancel(Ticket ticket) noexcept {
  State& s = *state_;
  const State::Request request = s.requests[ticket];
  std::unique_lock lock(s.mutex);
  for (uint64_t job = request.firstJob; job < request.endJob; ++job) s.mailbox.cancel(job);
  const auto deadline = std::chrono::steady_clock::now() + s.cancelLimit;
  lock.unlock();

  bool stopped = true;
  for (uint64_t job = request.firstJob; job < request.endJob; ++job) {
    while (stopped && s.mailbox.hasStarted(job) && !s.mailbox.hasFinished(job)) {
      stopped = std::chrono::steady_clock::now() < deadline;
      std::this_thread::yield();
    }
  }

  lock.lock();
  if (stopped) {
    s.endTicket(ticket);
  } else {
    if (request.key) s.keys.keepForever(*request.key);
    if (request.hashKey) s.keys.keepForever(*request.hashKey);
    s.cancelLimit = {};  // a lost GPU is waited for once, not once for each ticket
    lock.unlock();
    fail(s.stuck);
  }
  return stopped;
}

bool DeviceEngine::recall(Ticket ticket) noexcept {
  State& s = *state_;
  const State::Request request = s.requests[ticket];
  const std::lock_guard lock(s.mutex);
  if (!s.mailbox.recall(request.firstJob, request.endJob)) return false;
  s.endTicket(ticket);
  return true;
}

size_t DeviceEngine::tickets() const { return state_->requests.size(); }

unsigned DeviceEngine::width() const { return state_->blocks; }

int DeviceEngine::device() const { return state_->device; }

Bytes DeviceEngine::staging() const { return state_->staging.first(); }

Bytes DeviceEngine::extendStaging(size_t stagingSlots) {
  const RelaxedCaptureGuard relaxed;
  const CudaDeviceGuard onDevice(state_->device);
  const Bytes added = state_->staging.extend(stagingSlots);
  const std::lock_guard lock(state_->mutex);
  state_->mostKeys += 2 * stagingSlots;
  return added;
}

void DeviceEngine::launchWorker(cudaStream_t stream, EndWord& end) {
  launchWorker(stream, {.end = &end.ended}, width());
}

void DeviceEngine::launchWorker(cudaStream_t stream, const WorkerExit& exit, unsigned blocks) {
  checkCuda(launchWorkerKernel(state_->memory, exit, blocks, stream), "launching the worker");
}

bool DeviceEngine::launchSweeper(cudaStream_t stream, unsigned blocks) {
  State& s = *state_;
  const std::atomic_ref sweeping(s.sweeper[0].sweeping);
  if (sweeping.exchange(1)) return false;
  try {
    launchWorker(stream,
                 {.launch = s.sweepers + 1,
                  .lingerNanoseconds = kSweeperLinger.count(),
                  .status = &s.sweeper[0].status,
                  .departed = s.departed.get(),
                  .clear = &s.sweeper[0].sweeping},
                 blocks ? blocks : width());
  } catch (...) {
    sweeping = 0;
    throw;
  }
  ++s.sweepers;
  return true;
}

bool DeviceEngine::sweeping() const noexcept { return std::atomic_ref(state_->sweeper[0].sweeping).load() != 0; }

Presence DeviceEngine::sweeper() const noexcept {
  const uint32_t launched = state_->sweepers, status = std::atomic_ref(state_->sweeper[0].status).load();
  if (status % 2 != 0) return Presence::kRunning;
  return status == goneStatus(launched - 1) ? Presence::kQueued : Presence::kNone;
}

MailboxActivity DeviceEngine::activity() const noexcept {
  const std::lock_guard lock(state_->mutex);
  MailboxActivity activity = state_->mailbox.activity();
  activity.tickets = state_->requests.size() - state_->freeTickets.size();
  return activity;
}

void DeviceEngine::waitForPost(uint64_t posted) noexcept {
  State& s = *state_;
  std::unique_lock lock(s.mutex);
  s.posting.wait(lock, [&] { return std::exchange(s.woken, false) || s.mailbox.posted() > posted; });
}

void DeviceEngine::wake() noexcept {
  const std::lock_guard lock(state_->mutex);
  state_->woken = true;
  state_->posting.notify_one();
}

void DeviceEngine::throwIfFailed() const { state_->throwIfFailed(); }

void DeviceEngine::fail(const Error& error) noexcept {
  const std::lock_guard lock(state_->mutex);
  if (state_->failure) return;
  state_->failure = error;
  state_->failed.store(true, std::memory_order_release);
}

}  // namespace hushring
