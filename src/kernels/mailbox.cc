#include "kernels/mailbox.h"

#include <bit>

#include "base/serial.h"

namespace hushring {

Mailbox::Mailbox(size_t jobs)
    : size_(std::bit_ceil(jobs)),
      doorbell_(allocatePinned<Doorbell>(1)),
      ring_(allocatePinned<Job>(size_)),
      progress_(allocatePinned<Progress>(size_)) {}

void Mailbox::describe(WorkerMemory& memory) const {
  memory.posted = &doorbell_[0].posted;
  memory.ring = ring_.get();
  memory.progress = progress_.get();
  memory.ringMask = size_ - 1;
}

bool Mailbox::hasRoom(size_t jobs) {
  requireSerial(cursors_.posted, "the GPU's jobs");
  const auto fits = [&] { return cursors_.posted + jobs <= cursors_.finished + size_; };
  while (!fits() && !cursors_.idle() && hasFinished(cursors_.finished)) ++cursors_.finished;
  return fits();
}

// The last job tends to finish last. The members are copied, since each atomic load would have them read again.
bool Mailbox::haveFinished(uint64_t first, uint64_t end) const {
  Progress* const words = progress_.get();
  const size_t mask = size_ - 1;
  for (uint64_t job = end; job-- > first;) {
    if (std::atomic_ref(words[job & mask].mark).load() < finishedMark(job)) return false;
  }
  return true;
}

MailboxActivity Mailbox::activity() {
  while (!cursors_.idle() && hasFinished(cursors_.finished)) ++cursors_.finished;
  cursors_.claimed = std::max(cursors_.claimed, cursors_.finished);
  while (cursors_.waiting() && hasStarted(cursors_.claimed)) ++cursors_.claimed;
  return cursors_;
}

void Mailbox::cancel(uint64_t job) {
  // A finished job's entry may already hold another's.
  if (!hasFinished(job)) std::atomic_ref(ring_[job & (size_ - 1)].cancelled).store(kCancelled);
}

// A worker stores "started" and then reads `cancelled`, and this does the reverse. So if no job is seen as started,
// each worker will find kBeingRecalled or the decision. No entry is reused meanwhile, since nothing is posted.
bool Mailbox::recall(uint64_t first, uint64_t end) {
  const auto anyStarted = [&] {
    for (uint64_t job = first; job < end; ++job) {
      if (hasStarted(job)) return true;
    }
    return false;
  };
  const auto mark = [&](uint16_t value) {
    for (uint64_t job = first; job < end; ++job) std::atomic_ref(ring_[job & (size_ - 1)].cancelled).store(value);
  };
  if (anyStarted()) return false;
  mark(kBeingRecalled);
  const bool recalled = !anyStarted();
  mark(recalled ? kRecalled : 0);
  return recalled;
}

}  // namespace hushring
