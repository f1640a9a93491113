#include "net/channel/staging_pool.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace hushring {
namespace {

// A connection may hold at most this fraction of the number of free shared slots.
constexpr size_t kSharedDivisor = 8;
constexpr size_t kWordBits = 64;

size_t slotsIn(Bytes memory) { return std::min<size_t>(memory.size() / kStagingSlotBytes, UINT16_MAX); }

}  // namespace

StagingPool::StagingPool(Bytes memory) : StagingPool(memory, 0, slotsIn(memory) / 4) {}

// The shared slots come first in memory, and then the reserved ones.
StagingPool::StagingPool(Bytes memory, StagingSlot first, size_t reserved)
    : memory_(memory), first_(first), reservedCount_(reserved), freeShared_(slotsIn(memory) - reservedCount_) {
  for (size_t slot = slotsIn(memory); slot-- > freeShared_;) freeReserved_.push_back(first_ + slot);
  sharedBitmap_.resize(divideRoundingUp(freeShared_, kWordBits));
  for (size_t slot = 0; slot < freeShared_; ++slot) sharedBitmap_[slot / kWordBits] |= uint64_t{1} << slot % kWordBits;
}

size_t StagingPool::freeReservedSlots() {
  const std::lock_guard lock(mutex_);
  return freeReserved_.size();
}

std::optional<StagingPool::StagingSlot> StagingPool::takeShared(size_t count) {
  for (size_t word = 0; word < sharedBitmap_.size(); ++word) {
    uint64_t starts = sharedBitmap_[word];
    for (size_t length = 1; length < count && starts; length *= 2) starts &= starts >> std::min(length, count - length);
    if (!starts) continue;
    const int first = std::countr_zero(starts);
    sharedBitmap_[word] &= ~(((uint64_t{1} << count) - 1) << first);
    freeShared_ -= count;
    return first_ + word * kWordBits + first;
  }
  return std::nullopt;
}

StagingPool::Account::Account(StagingPool& pool) : pool_(pool) {
  if (pool.reservedCount_ == 0) return;
  const std::lock_guard lock(pool.mutex_);
  if (pool.freeReserved_.empty()) {
    throw Error(Error::kSystem, "the staging pool is at its limit of ", pool.reservedCount_,
                " connections; raise HUSHRING_POOL_BYTES");
  }
  reservedSlot_ = pool.freeReserved_.back();
  reservedSlotFree_ = true;
  pool.freeReserved_.pop_back();
}

StagingPool::Account::~Account() {
  const std::lock_guard lock(pool_.mutex_);
  if (reservedSlot_ && reservedSlotFree_) pool_.freeReserved_.push_back(*reservedSlot_);
}

size_t StagingPool::Account::take(std::span<StagingSlot> slots, size_t least, Claim claim) {
  const size_t own = reservedSlotFree_ && claim == Claim::kAny ? 1 : 0;
  if (slots.size() > own) {
    const std::lock_guard lock(pool_.mutex_);
    if (claim == Claim::kSpare && 2 * pool_.freeShared_ < slotsIn(pool_.memory_) - pool_.reservedCount_) return 0;
    const size_t limit = pool_.freeShared_ / kSharedDivisor;
    for (size_t run = std::min(slots.size(), limit - std::min(limit, sharedHeld_)); run > own && run >= least;
         run /= 2) {
      const std::optional<StagingSlot> first = pool_.takeShared(run);
      if (!first) continue;
      std::iota(slots.begin(), slots.begin() + run, *first);
      sharedHeld_ += run;
      return run;
    }
  }
  if (!reservedSlot_ || own == 0 || least > 1) return 0;
  reservedSlotFree_ = false;
  slots[0] = *reservedSlot_;
  return 1;
}

void StagingPool::Account::give(std::span<const StagingSlot> slots) noexcept {
  if (slots.empty()) return;
  if (slots[0] == reservedSlot_) {
    reservedSlotFree_ = true;
    return;
  }
  const std::lock_guard lock(pool_.mutex_);
  const size_t first = slots[0] - pool_.first_;  // a run lies within one word
  pool_.sharedBitmap_[first / kWordBits] |= ((uint64_t{1} << slots.size()) - 1) << first % kWordBits;
  pool_.freeShared_ += slots.size();
  sharedHeld_ -= slots.size();
}

}  // namespace hushring
