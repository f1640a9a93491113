#include "net/staging_pool.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace hushring {
namespace {

// A connection may hold this fraction of what is still free.
constexpr size_t kLoanDivisor = 8;

size_t cellsIn(Bytes memory) { return std::min<size_t>(memory.size() / kCellBytes, UINT16_MAX); }

}  // namespace

StagingPool::StagingPool(Bytes memory) : memory_(memory), homeCount_(cellsIn(memory) / 4) {
  for (size_t cell = cellsIn(memory); cell-- > 0;) (cell < homeCount_ ? homes_ : loans_).push_back(cell);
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

size_t StagingPool::Account::take(std::span<Cell> cells, size_t least) {
  const size_t own = homeFree_ ? 1 : 0;
  size_t loan = cells.size() - own;
  if (loan > 0) {
    const std::lock_guard lock(pool_.mutex_);
    const size_t limit = pool_.loans_.size() / kLoanDivisor;
    loan = std::min(loan, limit - std::min(limit, borrowed_));
    if (own + loan < least) return 0;
    std::copy_n(pool_.loans_.rbegin(), loan, cells.begin() + own);
    pool_.loans_.resize(pool_.loans_.size() - loan);
    borrowed_ += loan;
  }
  if (std::exchange(homeFree_, false)) cells[0] = home_;
  return own + loan;
}

void StagingPool::Account::give(std::span<const Cell> cells) noexcept {
  if (!cells.empty() && cells[0] == home_) {
    homeFree_ = true;
    cells = cells.subspan(1);
  }
  if (cells.empty()) return;
  const std::lock_guard lock(pool_.mutex_);
  pool_.loans_.insert(pool_.loans_.end(), cells.rbegin(), cells.rend());
  borrowed_ -= cells.size();
}

}  // namespace hushring
