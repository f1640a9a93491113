#include "coll/group/shared_pipe.h"

#include "base/counters.h"
#include "base/progress.h"

namespace hushring {

namespace {

// A record is a label and part of a message. It starts on a multiple of kAlignment, and never passes the ring's end.
constexpr size_t kLabelBytes = 16, kAlignment = 32, kMostPayloadBytes = 128 << 10;

size_t recordBytes(size_t payloadBytes) {
  return divideRoundingUp(kLabelBytes + payloadBytes, kAlignment) * kAlignment;
}

}  // namespace

struct SharedPipe::Header {
  std::atomic<uint64_t> emptied;  // the receiver's position
};

// A release store to `filled` publishes the record. It also publishes the clearing of the next label's `filled`, which
// may lie where old payload was.
struct SharedPipe::Label {
  std::atomic<uint32_t> filled;
  uint32_t tag;
  uint64_t messageBytes;
};

SharedPipe::SharedPipe(bool sending, uint32_t peer, std::shared_ptr<uint8_t> ring, Workspace& workspace, GpuMemory* gpu,
                       size_t capacity)
    : sending_(sending),
      peer_(peer),
      ring_(std::move(ring)),
      header_(*reinterpret_cast<Header*>(ring_.get())),
      capacity_(capacity),
      workspace_(workspace),
      gpu_(gpu) {}

bool SharedPipe::post(const Message& message) {
  if (messages_.full()) return false;
  messages_.push() = message;
  return true;
}

std::optional<uint64_t> SharedPipe::poll() {
  for (size_t step = 0; step < kMostCopies && done_ == 0; ++step) {
    const bool started = startCopy();
    if (!finishCopy() && !started) break;
  }
  if (done_ == 0) return std::nullopt;
  const uint64_t bytes = messages_[0].bytes;
  messages_.pop();
  --done_;
  --begun_;
  return bytes;
}

SharedPipe::Label& SharedPipe::labelAt(size_t place) const {
  static_assert(sizeof(Label) == kLabelBytes);
  return *reinterpret_cast<Label*>(ring_.get() + kHeaderBytes + place);
}

size_t SharedPipe::nextPayloadBytes() {
  return std::min({messages_[begun_].bytes - offset_, kMostPayloadBytes, capacity_ - place_ - kLabelBytes});
}

bool SharedPipe::nextRecordReady() {
  if (!sending_) return labelAt(place_).filled.load(std::memory_order_acquire) != 0;
  const uint64_t end = started_ + recordBytes(nextPayloadBytes()) + kLabelBytes;
  if (end - knownEmptied_ > capacity_) knownEmptied_ = header_.emptied.load(std::memory_order_acquire);
  return end - knownEmptied_ <= capacity_;
}

bool SharedPipe::needsPeerMonitor() { return begun_ < messages_.size() && copies_.empty() && !nextRecordReady(); }

bool SharedPipe::startCopy() {
  if (begun_ == messages_.size() || copies_.full() || !nextRecordReady()) return false;
  Message& message = messages_[begun_];
  Label& label = labelAt(place_);
  if (sending_) {
    label.messageBytes = message.bytes;
    label.tag = message.tag;
  } else if (offset_ == 0) {
    if (label.tag != message.tag) return false;
    const uint64_t announced = label.messageBytes;
    if (announced > message.bytes) {
      throw Error(Error::kUsage, "rank ", peer_, ": a message of ", announced, " bytes is larger than its receive of ",
                  message.bytes);
    }
    message.bytes = announced;
  }

  const size_t bytes = nextPayloadBytes();
  Copy copy{message.onDevice ? workspace_.device : &workspace_.host, std::nullopt, &label,
            started_ + recordBytes(bytes), offset_ + bytes == message.bytes};
  const size_t next = (place_ + recordBytes(bytes)) % capacity_;
  if (sending_) labelAt(next).filled.store(0, std::memory_order_relaxed);
  if (bytes > 0) {
    uint8_t *shared = nextPayload(message.onDevice), *own = message.data + offset_;
    copy.ticket =
        copy.engine->compute({.to = sending_ ? shared : own, .left = sending_ ? own : shared, .bytes = bytes});
    if (!copy.ticket) return false;
  }
  copies_.push() = copy;
  started_ = copy.end;
  place_ = next;
  offset_ = copy.endsMessage ? 0 : offset_ + bytes;
  begun_ += copy.endsMessage;
  if (sending_) count(Counter::kSharedMemoryBytes, bytes);
  return true;
}

bool SharedPipe::finishCopy() {
  if (copies_.empty()) return false;
  const Copy& copy = copies_[0];
  if (copy.ticket && copy.engine->poll(*copy.ticket) == Engine::Outcome::kPending) return false;
  sending_ ? copy.label->filled.store(1, std::memory_order_release)
           : header_.emptied.store(copy.end, std::memory_order_release);
  done_ += copy.endsMessage;
  copies_.pop();
  ++threadProgress;
  return true;
}

uint8_t* SharedPipe::nextPayload(bool forDevice) {
  uint8_t* const records = ring_.get() + kHeaderBytes;
  if (forDevice && !pinned_) pinned_ = gpu_->pin({records, capacity_});
  return (forDevice ? pinned_.get() : records) + place_ + kLabelBytes;
}

void SharedPipe::cancelCopies() noexcept {
  for (; !copies_.empty(); copies_.pop()) {
    if (const Copy& copy = copies_[0]; copy.ticket) copy.engine->cancel(*copy.ticket);
  }
}

}  // namespace hushring
