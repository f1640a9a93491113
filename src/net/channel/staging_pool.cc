#include "net/channel/staging_pool.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace hushring {
namespace {

// A connection may hold this fraction of what is still free.
constexpr size_t kLoanDivisor = 8;
constexpr size_t kWordBits = 64;

size_t stagingSlotsIn(Bytes memory) { return std::min<size_t>(memory.size() / kStagingSlotBytes, UINT16_MAX); }

}  // namespace

StagingPool::StagingPool(Bytes memory) : StagingPool(memory, 0, stagingSlotsIn(memory) / 4) {}

// The loans come first, and then the homes.
StagingPool::StagingPool(Bytes memory, StagingSlot first, size_t homes)
    : memory_(memory), first_(first), homeCount_(homes), freeLoans_(stagingSlotsIn(memory) - homeCount_) {
  for (size_t stagingSlot = stagingSlotsIn(memory); stagingSlot-- > freeLoans_;) homes_.push_back(first_ + stagingSlot);
  loans_.resize(divideRoundingUp(freeLoans_, kWordBits));
  for (size_t stagingSlot = 0; stagingSlot < freeLoans_; ++stagingSlot)
    loans_[stagingSlot / kWordBits] |= uint64_t{1} << stagingSlot % kWordBits;
}

size_t StagingPool::freeHomes() {
  const std::lock_guard lock(mutex_);
  return homes_.size();
}

std::optional<StagingPool::StagingSlot> StagingPool::lend(size_t count) {
  for (size_t word = 0; word < loans_.size(); ++word) {
    uint64_t starts = loans_[word];
    for (size_t length = 1; length < count && starts; ++length) starts &= starts >> 1;
    if (!starts) continue;
    const int first = std::countr_zero(starts);
    loans_[word] &= ~(((uint64_t{1} << count) - 1) << first);
    freeLoans_ -= count;
    return first_ + word * kWordBits + first;
  }
  return std::nullopt;
}

StagingPool::Account::Account(StagingPool& pool) : pool_(pool) {
  const std::lock_guard lock(pool.mutex_);
  if (pool.homes_.empty()) {
    throw Error(Error::kSystem, "the staging pool is at its limit of ", pool.homeCount_,
                " connections; raise HUSHRING_POOL_BYTES");
  }
  home_ = pool.homes_.back();
  pool.homes_.pop_back();
}

StagingPool::Account::~Account() {
  const std::lock_guard lock(pool_.mutex_);
  if (homeFree_) pool_.homes_.push_back(home_);
}

size_t StagingPool::Account::take(std::span<StagingSlot> stagingSlots, size_t least) {
  const size_t own = homeFree_ ? 1 : 0;
  if (stagingSlots.size() > own) {
    const std::lock_guard lock(pool_.mutex_);
    const size_t limit = pool_.freeLoans_ / kLoanDivisor;
    for (size_t loan = std::min(stagingSlots.size(), limit - std::min(limit, borrowed_)); loan > own && loan >= least;
         loan /= 2) {
      const std::optional<StagingSlot> first = pool_.lend(loan);
      if (!first) continue;
      std::iota(stagingSlots.begin(), stagingSlots.begin() + loan, *first);
      borrowed_ += loan;
      return loan;
    }
  }
  if (!homeFree_ || least > 1) return 0;
  homeFree_ = false;
  stagingSlots[0] = home_;
  return 1;
}

void StagingPool::Account::give(std::span<const StagingSlot> stagingSlots) noexcept {
  if (stagingSlots.empty()) return;
  if (stagingSlots[0] == home_) {
    homeFree_ = true;
    return;
  }
  const std::lock_guard lock(pool_.mutex_);
  for (const StagingSlot stagingSlot : stagingSlots) {
    const size_t loan = stagingSlot - pool_.first_;
    pool_.loans_[loan / kWordBits] |= uint64_t{1} << loan % kWordBits;
  }
  pool_.freeLoans_ += stagingSlots.size();
  borrowed_ -= stagingSlots.size();
}

}  // namespace hushring
