#include "coll/group/shared_pipe.h"

#include "base/counters.h"
#include "base/progress.h"

namespace hushring {

struct SharedPipe::Header {
  // The sender's, for each slot. `filled` counts slots, and its release publishes the slot and the rest of the label.
  struct alignas(64) Label {
    std::atomic<uint64_t> filled;
    uint64_t messageBytes;
    uint32_t tag;
  };
  std::array<Label, kSlots> labels;
  alignas(64) std::atomic<uint64_t> emptied;
};

SharedPipe::SharedPipe(bool sending, uint32_t peer, std::shared_ptr<uint8_t> ring, Workspace& workspace, GpuMemory* gpu)
    : sending_(sending),
      peer_(peer),
      ring_(std::move(ring)),
      header_(*reinterpret_cast<Header*>(ring_.get())),
      workspace_(workspace),
      gpu_(gpu) {}

bool SharedPipe::post(const Message& message) {
  if (messages_.full()) return false;
  messages_.push() = message;
  return true;
}

std::optional<uint64_t> SharedPipe::poll() {
  for (size_t step = 0; step < kSlots && done_ == 0; ++step) {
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

bool SharedPipe::slotReady() const {
  if (sending_) return started_ - header_.emptied.load(std::memory_order_acquire) < kSlots;
  return header_.labels[started_ % kSlots].filled.load(std::memory_order_acquire) == started_ + 1;
}

bool SharedPipe::waitsBlindly() { return begun_ < messages_.size() && copies_.empty() && !slotReady(); }

bool SharedPipe::startCopy() {
  if (begun_ == messages_.size() || copies_.full() || !slotReady()) return false;
  Message& message = messages_[begun_];
  Header::Label& label = header_.labels[started_ % kSlots];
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

  const size_t bytes = std::min<uint64_t>(message.bytes - offset_, kSlotBytes);
  Copy copy{message.onDevice ? workspace_.device : &workspace_.host, std::nullopt, offset_ + bytes == message.bytes};
  if (bytes > 0) {
    uint8_t *shared = slot(message.onDevice), *own = message.data + offset_;
    copy.ticket =
        copy.engine->compute({.to = sending_ ? shared : own, .left = sending_ ? own : shared, .bytes = bytes});
    if (!copy.ticket) return false;
  }
  copies_.push() = copy;
  ++started_;
  offset_ = copy.endsMessage ? 0 : offset_ + bytes;
  begun_ += copy.endsMessage;
  if (sending_) count(Counter::kSharedMemoryBytes, bytes);
  return true;
}

bool SharedPipe::finishCopy() {
  if (copies_.empty()) return false;
  const Copy& copy = copies_[0];
  if (copy.ticket && copy.engine->poll(*copy.ticket) == Engine::Outcome::kPending) return false;
  (sending_ ? header_.labels[finished_ % kSlots].filled : header_.emptied)
      .store(finished_ + 1, std::memory_order_release);
  ++finished_;
  done_ += copy.endsMessage;
  copies_.pop();
  ++threadProgress;
  return true;
}

uint8_t* SharedPipe::slot(bool forDevice) {
  uint8_t* const slots = ring_.get() + kHeaderBytes;
  if (forDevice && !pinned_) pinned_ = gpu_->pin({slots, kSlots * kSlotBytes});
  return (forDevice ? pinned_.get() : slots) + started_ % kSlots * kSlotBytes;
}

void SharedPipe::cancelCopies() noexcept {
  for (; !copies_.empty(); copies_.pop()) {
    if (const Copy& copy = copies_[0]; copy.ticket) copy.engine->cancel(*copy.ticket);
  }
}

}  // namespace hushring
