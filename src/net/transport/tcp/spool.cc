#include "net/transport/tcp/spool.h"

#include <atomic>
#include <cstring>

#include "base/error.h"

namespace hushring {
namespace {

constexpr int kMaxReadsAtOnce = 16;  // so that one peer cannot hold the reactor

std::atomic<size_t> blocksInProcess;

}  // namespace

Spool::~Spool() { blocksInProcess -= blocks_.size(); }

size_t Spool::read(std::span<const iovec> parts) {
  const std::lock_guard lock(mutex_);
  if (blocks_.empty()) return socket_->read(parts);
  size_t total = 0;
  for (const iovec& part : parts) {
    for (size_t done = 0; done < part.iov_len && !blocks_.empty();) {
      Block& block = blocks_.front();
      const size_t bytes = std::min(part.iov_len - done, block.end - block.begin);
      std::memcpy(static_cast<uint8_t*>(part.iov_base) + done, &block.bytes[block.begin], bytes);
      done += bytes;
      total += bytes;
      block.begin += bytes;
      if (block.begin < block.end) continue;
      blocks_.pop_front();
      --blocksInProcess;
    }
  }
  return total;
}

bool Spool::readable() {
  const std::lock_guard lock(mutex_);
  return !blocks_.empty() || socket_->readable();
}

Spool::State Spool::fill() {
  const std::lock_guard lock(mutex_);
  for (int reads = 0; reads < kMaxReadsAtOnce; ++reads) {
    if (socket_->hungUp()) return State::kComplete;
    if (!socket_->readable()) break;
    if (blocks_.empty() || blocks_.back().end == blocks_.back().bytes.size()) {
      if (blocksInProcess >= kMaxBytes / sizeof(Block)) return State::kFull;
      try {
        blocks_.emplace_back();
      } catch (const std::bad_alloc&) {
        return State::kFull;
      }
      ++blocksInProcess;
    }
    Block& block = blocks_.back();
    try {
      block.end += socket_->read(Bytes(block.bytes).subspan(block.end));
    } catch (const Error&) {
      reads = kMaxReadsAtOnce;  // the next call finds that the stream has ended, and so does its reader
    }
    if (block.end > 0) continue;
    blocks_.pop_back();
    --blocksInProcess;
  }
  return State::kFilling;
}

}  // namespace hushring
