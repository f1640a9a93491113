#include "crypto/host_engine.h"

#include <numeric>

#include "base/error.h"
#include "crypto/publish.h"

namespace hushring {
namespace {

// Enough to keep every helper busy. A ticket is an index into them, or one of two for work that start() did itself.
constexpr Engine::Ticket kJobs = 4 * kMaxThreads;
constexpr Engine::Ticket kDoneInline = kJobs, kForgedInline = kJobs + 1;

// Some ten microseconds of arithmetic. Less is not worth another thread's time.
constexpr size_t kMinPartBytes = 128 << 10;

struct HostKey final : Engine::Key {
  HostKey(const TrafficKey& key, GcmLibrary library) : traffic(key), gcm(Gcm::create(key.key(), library)) {}

  TrafficKey traffic;
  std::unique_ptr<Gcm> gcm;
};

// Works on segments [first, end), and stops at a forged one.
[[nodiscard]] bool transform(Engine::Operation operation, const HostKey& key, const Chunk& chunk, Bytes staging,
                             uint32_t first, uint32_t end) {
  for (uint32_t i = first; i < end; ++i) {
    const Nonce nonce = key.traffic.nonce(chunk.message, chunk.position(i));
    const size_t bytes = chunk.segmentBytes(i);
    uint8_t* const plain = chunk.plain + i * kSegmentBytes;
    uint8_t* const cell = &staging[chunk.cells[i] * kCellBytes];
    if (operation == Engine::Operation::kSeal) {
      key.gcm->seal(nonce, {}, {plain, bytes}, cell + kCellTextOffset, cell + kCellTagOffset);
      continue;
    }
    // Not in place: staging goes to the network, so it never holds plaintext.
    alignas(64) uint8_t unverified[kSegmentBytes];
    if (!key.gcm->open(nonce, {}, {cell + kCellTextOffset, bytes}, unverified, cell + kCellTagOffset)) return false;
    publish(plain, {unverified, bytes});
  }
  return true;
}

}  // namespace

class HostEngine::Job final : public Task {
 public:
  std::optional<Arithmetic> arithmetic;  // in place of the next four
  Operation operation{};
  const HostKey* key = nullptr;
  Chunk chunk;
  Bytes staging;
  unsigned ways = 1;
  std::atomic<bool> forged = false, broken = false;

 private:
  void runPart(unsigned part) noexcept override {
    if (arithmetic) return computeOnHost(arithmetic->part(part, ways));
    const uint32_t segments = chunk.segments();
    try {
      if (!transform(operation, *key, chunk, staging, segments * part / ways, segments * (part + 1) / ways)) {
        forged = true;
      }
    } catch (...) {
      broken = true;
    }
  }
};

HostEngine::HostEngine(Bytes staging, Crew& crew, GcmLibrary library)
    : staging_(staging), crew_(crew), library_(library), jobs_(kJobs), idle_(kJobs) {
  std::iota(idle_.begin(), idle_.end(), 0);
}

HostEngine::~HostEngine() = default;

std::unique_ptr<Engine::Key> HostEngine::prepare(const TrafficKey& key) {
  return std::make_unique<HostKey>(key, library_);
}

std::optional<Engine::Ticket> HostEngine::start(Operation operation, const Key& key, const Chunk& chunk,
                                                unsigned ways) {
  const auto& hostKey = static_cast<const HostKey&>(key);
  // A failed communicator may sit on its tickets until it is aborted, so nobody waits for one.
  const std::optional<Ticket> ticket = ways > 0 ? takeIdle() : std::nullopt;
  if (!ticket) {
    return transform(operation, hostKey, chunk, staging_, 0, chunk.segments()) ? kDoneInline : kForgedInline;
  }

  Job& job = jobs_[*ticket];
  job.arithmetic.reset();
  job.operation = operation;
  job.key = &hostKey;
  job.chunk = chunk;
  job.staging = staging_;
  job.ways = ways;
  job.forged = job.broken = false;
  crew_.submit(job, ways);
  return ticket;
}

std::optional<Engine::Ticket> HostEngine::compute(const Arithmetic& arithmetic) {
  arithmetic.check();
  const unsigned ways = std::min<size_t>(arithmetic.bytes / kMinPartBytes, width());
  const std::optional<Ticket> ticket = ways > 1 ? takeIdle() : std::nullopt;
  if (!ticket) {
    computeOnHost(arithmetic);
    return kDoneInline;
  }

  Job& job = jobs_[*ticket];
  job.arithmetic = arithmetic;
  job.ways = ways;
  job.forged = job.broken = false;
  crew_.submit(job, ways);
  return ticket;
}

Engine::Outcome HostEngine::poll(Ticket ticket) {
  if (ticket >= kJobs) return ticket == kDoneInline ? Outcome::kDone : Outcome::kForged;
  const Job& job = jobs_[ticket];
  if (!job.finished()) return Outcome::kPending;
  if (job.broken) throw Error(Error::kSystem, gcmLibraryName(library_), " failed in AES-GCM");
  const Outcome outcome = job.forged ? Outcome::kForged : Outcome::kDone;
  recycle(ticket);
  return outcome;
}

bool HostEngine::cancel(Ticket ticket) noexcept {
  if (ticket < kJobs) {
    crew_.withdraw(jobs_[ticket]);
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
