// Staging memory, in cells of one sealed segment, shared between connections.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "base/bytes.h"
#include "crypto/segment.h"

namespace hushring {

// A connection may sit on cells for minutes while its peer is late. So some of the cells are homes, one for each
// connection, with which it can always move on; the rest are lent, and less readily the fewer are left.
class StagingPool {
 public:
  using Cell = uint16_t;

  // One connection's use of the pool.
  class Account {
   public:
    // Throws if the pool has as many connections as homes.
    explicit Account(StagingPool& pool);
    Account(const Account&) = delete;
    Account& operator=(const Account&) = delete;
    ~Account();

    // Fills a prefix of `cells` and returns its length: as many as can be had, or none if that is under `least`.
    // They are adjacent, so that a fabric can move them as one message.
    size_t take(std::span<Cell> cells, size_t least);
    // Cells that are not given back stay out of use for good.
    void give(std::span<const Cell> cells) noexcept;

   private:
    StagingPool& pool_;
    Cell home_ = 0;
    bool homeFree_ = true;
    size_t borrowed_ = 0;
  };

  // A quarter of the cells are homes.
  explicit StagingPool(Bytes memory);
  // For a part of an engine's staging, which begins at its cell `first`.
  StagingPool(Bytes memory, Cell first, size_t homes);

  uint8_t* address(Cell cell) const { return &memory_[(cell - first_) * kCellBytes]; }
  Bytes memory() const { return memory_; }
  size_t homes() const { return homeCount_; }
  size_t freeHomes();

 private:
  // The lowest run of free loans, so that the same few cells stay in the cache.
  std::optional<Cell> lend(size_t count);

  Bytes memory_;
  Cell first_;
  size_t homeCount_;
  std::mutex mutex_;
  std::vector<Cell> homes_;
  std::vector<uint64_t> loans_;  // a bit for each cell, set while it is free
  size_t freeLoans_ = 0;
};

}  // namespace hushring
