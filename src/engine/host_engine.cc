#include "engine/host_engine.h"

#include <numeric>
#include <variant>

#include "base/error.h"
#include "engine/hear/host.h"
#include "engine/publish.h"

namespace hushring {
namespace {

// Enough jobs to keep every helper busy. A ticket below kJobs is a job's index; a higher one encodes the outcome of
// work that was done inline.
constexpr Engine::Ticket kJobs = 4 * kMaxThreads;
constexpr Engine::Ticket ticketFor(Engine::Outcome outcome) { return kJobs + static_cast<unsigned>(outcome); }

// Some ten microseconds of arithmetic. Less is not worth another thread's time.
constexpr size_t kMinPartBytes = 128 << 10;

struct HostKey final : Engine::Key {
  HostKey(const TrafficKey& key, CipherLibrary library) : traffic(key), aead(key.aead(library)) {}

  TrafficKey traffic;
  std::unique_ptr<Aead> aead;
};

// Works on segments [first, end), and stops at a forged one. A library may pass over the ciphertext twice, to hash and
// to cipher, and a write in between would flip bits under a valid tag. So it never works on exposed staging.
[[nodiscard]] Engine::Outcome transform(Engine::Operation operation, const HostKey& key, const Chunk& chunk,
                                        Bytes staging, Exposure exposure, uint32_t first, uint32_t end) {
  const bool exposed = exposure == Exposure::kExposed;
  alignas(64) uint8_t own[kStagingSlotBytes];  // also for opening, since staging never holds plaintext
  uint8_t* const unverified = own + kSlotTextOffset;
  for (uint32_t i = first; i < end; ++i) {
    const Nonce nonce = key.traffic.nonce(chunk.message, chunk.position(i));
    const size_t bytes = chunk.segmentBytes(i);
    uint8_t* const plain = chunk.plain + i * kSegmentBytes;
    uint8_t* const stagingSlot = &staging[chunk.stagingSlots[i] * kStagingSlotBytes];
    uint8_t* const sealed = exposed ? own : stagingSlot;
    if (operation == Engine::Operation::kSeal) {
      key.aead->seal(nonce, {}, {plain, bytes}, sealed + kSlotTextOffset, sealed + kSlotTagOffset);
      if (exposed) std::memcpy(stagingSlot + kSlotTagOffset, own + kSlotTagOffset, kTagBytes + bytes);
      continue;
    }
    if (exposed) std::memcpy(own + kSlotTagOffset, stagingSlot + kSlotTagOffset, kTagBytes + bytes);
    if (!key.aead->open(nonce, {}, {sealed + kSlotTextOffset, bytes}, unverified, sealed + kSlotTagOffset)) {
      return Engine::Outcome::kForged;
    }
    publish(plain, {unverified, bytes});
    // A message of this size may be a group's key, which must not stay on the stack for a core dump to hold.
    if (bytes == Secret::size()) wipe(unverified, bytes);
  }
  return Engine::Outcome::kDone;
}

}  // namespace

class HostEngine::Job final : public Task {
 public:
  struct Segments {
    Operation operation;
    const HostKey* key;
    Chunk chunk;
    Bytes staging;
    Exposure exposure;
  };
  struct KeyedPass {
    hear::Pass pass;
    const hear::HostKeys* keys;
  };
  using Work = std::variant<Arithmetic, Segments, KeyedPass>;

  void submit(ThreadPool& threadPool, const Work& what, unsigned parts) {
    work = what;
    ways = parts;
    outcome = Outcome::kDone;
    broken = false;
    threadPool.submit(*this, ways);
  }

  Work work;
  unsigned ways = 1;
  std::atomic<Outcome> outcome = Outcome::kDone;
  std::atomic<bool> broken = false;

 private:
  void runPart(unsigned part) noexcept override {
    try {
      const Outcome result = std::visit([&](const auto& what) { return run(what, part); }, work);
      if (result != Outcome::kDone) outcome = result;
    } catch (...) {
      broken = true;
    }
  }

  Outcome run(const Arithmetic& arithmetic, unsigned part) const {
    computeOnHost(arithmetic.part(part, ways));
    return Outcome::kDone;
  }
  Outcome run(const Segments& what, unsigned part) const {
    const uint32_t segments = what.chunk.segments();
    return transform(what.operation, *what.key, what.chunk, what.staging, what.exposure, segments * part / ways,
                     segments * (part + 1) / ways);
  }
  Outcome run(const KeyedPass& what, unsigned part) const {
    return hear::runOnHost(what.pass.part(part, ways), what.keys);
  }
};

HostEngine::HostEngine(Bytes staging, ThreadPool& threadPool, Exposure exposure, CipherLibrary library)
    : staging_(staging), exposure_(exposure), threadPool_(threadPool), library_(library), jobs_(kJobs), idle_(kJobs) {
  std::iota(idle_.begin(), idle_.end(), 0);
}

HostEngine::~HostEngine() = default;

std::unique_ptr<Engine::Key> HostEngine::prepare(const TrafficKey& key) {
  return std::make_unique<HostKey>(key, library_);
}

std::optional<Engine::Ticket> HostEngine::start(Operation operation, const Key& key, const Chunk& chunk,
                                                unsigned ways) {
  const auto& hostKey = static_cast<const HostKey&>(key);
  // With no idle job, work inline rather than wait: a failed communicator may hold its tickets until it is aborted.
  const std::optional<Ticket> ticket = ways > 0 ? takeIdle() : std::nullopt;
  if (!ticket) return ticketFor(transform(operation, hostKey, chunk, staging_, exposure_, 0, chunk.segments()));
  jobs_[*ticket].submit(threadPool_, Job::Segments{operation, &hostKey, chunk, staging_, exposure_}, ways);
  return ticket;
}

std::optional<Engine::Ticket> HostEngine::compute(const Arithmetic& arithmetic) {
  arithmetic.check();
  const unsigned ways = std::min<size_t>(arithmetic.bytes / kMinPartBytes, width());
  const std::optional<Ticket> ticket = ways > 1 ? takeIdle() : std::nullopt;
  if (!ticket) {
    computeOnHost(arithmetic);
    return ticketFor(Outcome::kDone);
  }
  jobs_[*ticket].submit(threadPool_, arithmetic, ways);
  return ticket;
}

std::unique_ptr<Engine::Key> HostEngine::prepare(const hear::Keys& keys) {
  return std::make_unique<hear::HostKeys>(keys, ctrLibraryFor(library_));
}

std::optional<Engine::Ticket> HostEngine::start(const hear::Pass& pass, const Key* keys) {
  pass.check(keys != nullptr);
  const auto* hostKeys = static_cast<const hear::HostKeys*>(keys);
  const unsigned ways = std::min<size_t>(pass.format.codewordBytes(pass.count) / kMinPartBytes, width());
  const std::optional<Ticket> ticket = ways > 1 ? takeIdle() : std::nullopt;
  if (!ticket) return ticketFor(hear::runOnHost(pass, hostKeys));
  jobs_[*ticket].submit(threadPool_, Job::KeyedPass{pass, hostKeys}, ways);
  return ticket;
}

Engine::Outcome HostEngine::poll(Ticket ticket) {
  if (ticket >= kJobs) return static_cast<Outcome>(ticket - kJobs);
  const Job& job = jobs_[ticket];
  if (!job.finished()) return Outcome::kPending;
  if (job.broken) throw Error(Error::kSystem, cipherLibraryName(library_), " failed in a cipher");
  const Outcome outcome = job.outcome;
  recycle(ticket);
  return outcome;
}

bool HostEngine::cancel(Ticket ticket) noexcept {
  if (ticket < kJobs) {
    threadPool_.withdraw(jobs_[ticket]);
    recycle(ticket);
  }
  return true;
}

std::optional<Engine::Ticket> HostEngine::takeIdle() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) return std::nullopt;
  const Ticket ticket = idle_.back();
  idle_.pop_back();
  return ticket;
}

void HostEngine::recycle(Ticket ticket) noexcept {
  const std::lock_guard lock(mutex_);
  idle_.push_back(ticket);
}

}  // namespace hushring
