#include "net/channel/channel.h"

#include <ctime>

#include "base/counters.h"
#include "base/progress.h"
#include "base/serial.h"
#include "base/stats.h"

namespace hushring {
namespace {

// Bounds the work of one call, so that a caller with many connections can serve them all.
constexpr int kMaxPasses = 4;

StagingPool::Account openAccount(StagingPool& pool, Control& control) {
  try {
    return StagingPool::Account(pool);
  } catch (const Error& error) {
    throw control.fail(error);
  }
}

// It moves in steps of milliseconds, which average out over many sends, and costs one load.
uint64_t coarseNanoseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1'000'000'000ULL + now.tv_nsec;
}

}  // namespace

// Halts the channel at the end of a scope, even on an exception. Halting closes an inner plugin's connection, so the
// peer must be told the cause first.
struct Channel::HaltOnExit {
  Channel& channel;
  ~HaltOnExit() { channel.halt(); }
};

Channel::Channel(Engine::Operation operation, Session& session, Workspace& workspace, const Profile& profile,
                 const LinkCost& link)
    : control_(std::move(session.control)),
      workspace_(workspace),
      keys_(session.payloadKeys),
      peer_(*session.peer),
      operation_(operation),
      overVerbs_(session.sockets.empty()),
      hostChunkSizer_(ChunkSizer::Place::kHost, profile.host, link, workspace.host.width(), overVerbs_),
      deviceChunkSizer_(ChunkSizer::Place::kDevice, profile.device, link,
                        workspace.device ? workspace.device->width() : 1, overVerbs_),
      stagingSlots_(openAccount(workspace.pool, *control_)) {
  for (const DataSocket& socket : session.sockets) streams_.push_back(socket.stream.get());
  if (workspace.devicePool) deviceSlots_.emplace(workspace.devicePool->pool);
}

bool Channel::reachesDevice() const { return std::ranges::all_of(streams_, &Stream::reachesDevice); }

bool Channel::setUp() {
  const std::lock_guard lock(mutex_);
  if (halted_) requireRunning();
  try {
    control_->await();
    bool done = true;
    for (Stream* stream : streams_) done &= onSocket([&] { return stream->setUp(); });
    if (!done && control_->failed()) throw control_->failure();
    return done;
  } catch (...) {
    const HaltOnExit halting{*this};
    throw control_->fail(currentError());
  }
}

void Channel::requireUsable() const { mark_.requireSameProcess("connection"); }

void Channel::requireRunning() {
  if (control_->failed()) throw control_->failure();
  if (halted_) throw Error(Error::kSystem, "it failed, and memory ran out before the cause was recorded");
}

Channel::Request* Channel::post(const Region& region, void* data, uint64_t bytes, uint32_t tag) {
  requireUsable();
  if (operation_ == Engine::Operation::kSeal && bytes > kMaxMessageBytes) {
    throw Error(Error::kUsage, "a message of ", bytes, " bytes is over the limit of ", kMaxMessageBytes);
  }
  if (!data && bytes > 0) throw Error(Error::kUsage, "a buffer's address is null");
  if (region.onDevice && !workspace_.device) throw Error(Error::kUsage, "device memory needs the device engine");
  if (region.masked && !region.masked->holds({static_cast<uint8_t*>(data), bytes})) {
    throw Error(Error::kInternal, "only the masker's own memory may travel unsealed");
  }

  const std::lock_guard lock(mutex_);
  Request* request = &requests_[requests_.size()];
  if (request->state != Request::kFree) {
    request = nullptr;
  } else if (!halted_ && !control_->failed()) {
    if (operation_ == Engine::Operation::kSeal && requests_.empty()) sendingSince_ = coarseNanoseconds();
    requests_.push() = {this, &region, static_cast<uint8_t*>(data), bytes, tag, Request::kActive};
  }
  progress();
  return request;
}

std::optional<uint64_t> Channel::test(Request& request) {
  requireUsable();
  const std::lock_guard lock(mutex_);
  if (request.state == Request::kFree) throw Error(Error::kUsage, "a request was tested after it had ended");
  try {
    if (request.state == Request::kActive) progress();
  } catch (const Error&) {
    if (request.state == Request::kActive) throw;  // else it ended before the failure, which the next call reports
  }
  if (request.state == Request::kActive) return std::nullopt;
  request.state = Request::kFree;
  return request.bytes;
}

void Channel::withdraw(const Region& region) {
  if (inherited()) return;
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < requests_.size(); ++i) {
    if (requests_[i].region != &region) continue;
    const HaltOnExit halting{*this};
    control_->fail({Error::kUsage, "a transfer was abandoned, as in an abort: its buffer was deregistered"});
    return;
  }
}

void Channel::abort(const Error& cause) {
  const std::lock_guard lock(mutex_);
  const HaltOnExit halting{*this};
  control_->fail(cause);
}

void Channel::progress() {
  try {
    requireRunning();
    if (!standsBy_) control_->await();
    bool moving = true;
    for (int pass = 0; moving && pass < kMaxPasses; ++pass) {
      moving = advance();
      threadProgress += moving;
    }
    if (!moving && !pieces_.empty() && workspace_.threadPool.callerHelps()) workspace_.threadPool.help();
  } catch (...) {
    const HaltOnExit halting{*this};
    throw control_->fail(currentError());
  }
}

Cut Channel::chooseCut() {
  const Request& request = requests_[cut_];
  if (request.region->masked) return {kMaxChunkSegments, 0};
  // A receive that is only posted is no load, so a receiver counts the chunks that have begun to arrive.
  const size_t queued = operation_ == Engine::Operation::kSeal ? requests_.size() : pieces_.size() + 1;
  return (request.region->onDevice ? deviceChunkSizer_ : hostChunkSizer_).choose(request.bytes, queued);
}

Channel::Slots Channel::takeDeviceSlots(unsigned segments, StagingPool::Claim claim) {
  Slots slots{.onDevice = true};
  if (deviceSlots_) slots.count = deviceSlots_->take(std::span(slots.numbers).first(segments), segments, claim);
  return slots;
}

Channel::Slots Channel::takeHostSlots(unsigned segments, unsigned least, StagingPool::Claim claim) {
  Slots slots;
  slots.count = stagingSlots_.take(std::span(slots.numbers).first(segments), least, claim);
  return slots;
}

// If our own pieces will free staging slots soon, it waits for them rather than cut a smaller piece, or a pinned one.
Channel::Piece* Channel::cutPiece(unsigned segments, unsigned ways, bool wholeRecord) {
  if (pieces_.full()) return nullptr;
  requireSerial(message_, "messages");
  const Region& region = *requests_[cut_].region;
  if (segments == 0 || (region.masked && !overVerbs_)) return &addPiece({}, segments, ways);
  if (wholeRecord && bytesLeft() > kMaxHeadText && stagesOnDevice(region)) {
    const Slots slots = takeDeviceSlots(segments, StagingPool::Claim::kShared);
    if (slots.count > 0) return &addPiece(slots, segments, ways);
    if (deviceSlots_ && deviceSlots_->holdsShared()) return nullptr;
  }
  const Slots slots = takeHostSlots(segments, pieces_.empty() ? 1 : segments, StagingPool::Claim::kAny);
  return slots.count > 0 ? &addPiece(slots, slots.count, ways) : nullptr;
}

Channel::Piece& Channel::addPiece(const Slots& slots, unsigned segments, unsigned ways) {
  const Request& request = requests_[cut_];
  Piece& piece = pieces_.push();
  Chunk& chunk = piece.chunk;
  chunk.stagingSlots = slots.numbers;
  chunk.stagedOnDevice = slots.onDevice;
  piece.slotCount = slots.count;
  chunk.plain = request.data + offset_;
  chunk.bytes = std::min<uint64_t>(bytesLeft(), segments * kSegmentBytes);
  chunk.polled = request.region->polled;
  chunk.message = message_;
  chunk.firstSegment = offset_ / kSegmentBytes;
  chunk.endsMessage = chunk.bytes == bytesLeft();
  piece.stage = Piece::Stage::kForEngine;
  piece.region = *request.region;
  piece.ways = std::min(ways, segments);
  piece.epoch = &keys_.use(piece.region.masked ? 0 : chunk.bytes);

  offset_ += chunk.bytes;
  if (chunk.endsMessage) {
    offset_ = 0;
    ++cut_;
    ++message_;
  }
  return piece;
}

bool Channel::runEngine(Piece& piece) {
  const bool sealing = operation_ == Engine::Operation::kSeal;
  if (!piece.region.masked && piece.chunk.bytes > 0) {
    Engine& engine = engineOf(piece);
    if (piece.stage == Piece::Stage::kForEngine) {
      auto& key = piece.region.onDevice ? piece.epoch->onDevice : piece.epoch->onHost;
      if (!key) key = engine.prepare(piece.epoch->key);
      piece.trace.start(sealing ? "seal" : "open");
      const std::optional<Engine::Ticket> ticket = engine.start(operation_, *key, piece.chunk, piece.ways);
      if (!ticket) return false;
      piece.ticket = *ticket;
      piece.stage = Piece::Stage::kInEngine;
      if (piece.region.onDevice) return false;  // a GPU takes microseconds
    }
    const Engine::Outcome outcome = engine.poll(piece.ticket);
    if (outcome == Engine::Outcome::kPending) return false;
    piece.stage = Piece::Stage::kForSocket;
    piece.trace.end();
    if (outcome == Engine::Outcome::kForged) {
      count(Counter::kAuthFailures);
      throw Error(Error::kAuthentication, "message ", piece.chunk.message,
                  " failed authentication: bytes were changed on the way");
    }
    using enum Counter;
    count(piece.region.onDevice ? (sealing ? kSealedBytesDevice : kOpenedBytesDevice)
                                : (sealing ? kSealedBytesHost : kOpenedBytesHost),
          piece.region.payload ? piece.chunk.bytes : 0);
    if (piece.chunk.stagedOnDevice) count(kStagedBytesDevice, piece.chunk.bytes);
  }
  keys_.release(*std::exchange(piece.epoch, nullptr));
  piece.stage = sealing ? Piece::Stage::kForSocket : Piece::Stage::kDone;
  return true;
}

bool Channel::retire() {
  const size_t before = pieces_.size();
  for (; !pieces_.empty() && pieces_[0].stage == Piece::Stage::kDone; pieces_.pop()) {
    const Chunk& chunk = pieces_[0].chunk;
    giveSlots(pieces_[0].stagingSlots(), chunk.stagedOnDevice);
    if (!chunk.endsMessage) continue;
    countMessage(requests_[0].bytes);
    requests_[0].state = Request::kDone;
    requests_.pop();
    --cut_;
  }
  return pieces_.size() < before;
}

void Channel::countMessage(uint64_t bytes) {
  const bool sent = operation_ == Engine::Operation::kSeal;
  count(sent ? Counter::kMessagesSent : Counter::kMessagesReceived);
  (sent ? peer_.sentBytes : peer_.receivedBytes).fetch_add(bytes, std::memory_order_relaxed);
  // The clock is read when the queue runs empty, and now and then if it never does.
  constexpr uint64_t kMessagesPerReading = 64;
  if (!sent || (requests_.size() > 1 && (message_ - cut_) % kMessagesPerReading != 0)) return;
  const uint64_t now = coarseNanoseconds(), since = std::exchange(sendingSince_, now);
  if (now != since) peer_.sendingNanoseconds.fetch_add(now - since, std::memory_order_relaxed);
}

void Channel::halt() noexcept {
  halted_ = true;
  const bool dataLinksQuiet = stopDataLinks();
  for (; !pieces_.empty(); pieces_.pop()) {
    Piece& piece = pieces_[0];
    piece.trace.end();
    const bool quiet = piece.stage == Piece::Stage::kInEngine
                           ? engineOf(piece).cancel(piece.ticket)
                           : piece.stage != Piece::Stage::kInSocket || dataLinksQuiet;
    if (quiet) giveSlots(piece.stagingSlots(), piece.chunk.stagedOnDevice);
    if (piece.epoch) keys_.release(*std::exchange(piece.epoch, nullptr));
  }
}

}  // namespace hushring
