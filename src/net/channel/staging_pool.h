// Staging memory, in staging slots of one sealed segment, shared between connections.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "base/bytes.h"
#include "crypto/segment.h"

namespace hushring {

// A connection may sit on staging slots for minutes while its peer is late. So some of the staging slots are homes, one
// for each connection, with which it can always move on; the rest are lent, and less readily the fewer are left.
class StagingPool {
 public:
  using StagingSlot = uint16_t;

  // One connection's use of the pool.
  class Account {
   public:
    // Throws if the pool has as many connections as homes.
    explicit Account(StagingPool& pool);
    Account(const Account&) = delete;
    Account& operator=(const Account&) = delete;
    ~Account();

    // Fills a prefix of `staging slots` and returns its length: as many as can be had, or none if that is under
    // `least`. They are adjacent, so that a fabric can move them as one message.
    size_t take(std::span<StagingSlot> stagingSlots, size_t least);
    // Cells that are not given back stay out of use for good.
    void give(std::span<const StagingSlot> stagingSlots) noexcept;

   private:
    StagingPool& pool_;
    StagingSlot home_ = 0;
    bool homeFree_ = true;
    size_t borrowed_ = 0;
  };

  // A quarter of the staging slots are homes.
  explicit StagingPool(Bytes memory);
  // For a part of an engine's staging, which begins at its staging slot `first`.
  StagingPool(Bytes memory, StagingSlot first, size_t homes);

  uint8_t* address(StagingSlot stagingSlot) const { return &memory_[(stagingSlot - first_) * kStagingSlotBytes]; }
  Bytes memory() const { return memory_; }
  size_t homes() const { return homeCount_; }
  size_t freeHomes();

 private:
  // The lowest run of free loans, so that the same few staging slots stay in the cache.
  std::optional<StagingSlot> lend(size_t count);

  Bytes memory_;
  StagingSlot first_;
  size_t homeCount_;
  std::mutex mutex_;
  std::vector<StagingSlot> homes_;
  std::vector<uint64_t> loans_;  // a bit for each staging slot, set while it is free
  size_t freeLoans_ = 0;
};

}  // namespace hushring
