// Divides staging memory among connections, in slots of one sealed segment.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "base/bytes.h"
#include "crypto/segment.h"

namespace hushring {

inline uint64_t segmentsIn(uint64_t bytes) { return divideRoundingUp<uint64_t>(bytes, kSegmentBytes); }

// A connection may hold slots for minutes while its peer is late. So each connection has one reserved slot, with which
// it can always make progress. The other slots are shared, and a connection's quota shrinks as they run out.
class StagingPool {
 public:
  using StagingSlot = uint16_t;

  // Where slots may come from: kShared leaves out the reserved slot, and kSpare also the last half of the shared ones.
  enum class Claim { kAny, kShared, kSpare };

  // One connection's use of the pool.
  class Account {
   public:
    // Throws if the pool has reserved slots, and none is free.
    explicit Account(StagingPool& pool);
    Account(const Account&) = delete;
    Account& operator=(const Account&) = delete;
    ~Account();

    // Fills a prefix of `slots` and returns its length: as many as are available, or none if that is under `least`. The
    // slots are adjacent, so that a fabric can move them as one message.
    size_t take(std::span<StagingSlot> slots, size_t least, Claim claim = Claim::kAny);
    // Gives back adjacent slots from one take. Those that are not given back stay out of use permanently.
    void give(std::span<const StagingSlot> slots) noexcept;
    bool holdsShared() const { return sharedHeld_ > 0; }

   private:
    StagingPool& pool_;
    std::optional<StagingSlot> reservedSlot_;
    bool reservedSlotFree_ = false;
    size_t sharedHeld_ = 0;
  };

  // A quarter of the slots are reserved slots.
  explicit StagingPool(Bytes memory);
  // For a part of an engine's staging, which begins at the engine's slot `first`.
  StagingPool(Bytes memory, StagingSlot first, size_t reserved);

  uint8_t* address(StagingSlot slot) const { return &memory_[(slot - first_) * kStagingSlotBytes]; }
  Bytes memory() const { return memory_; }
  size_t reservedSlots() const { return reservedCount_; }
  size_t freeReservedSlots();

 private:
  // Takes the lowest run of free shared slots, so that the same few slots stay in the cache.
  std::optional<StagingSlot> takeShared(size_t count);

  Bytes memory_;
  StagingSlot first_;
  size_t reservedCount_;
  std::mutex mutex_;
  std::vector<StagingSlot> freeReserved_;
  std::vector<uint64_t> sharedBitmap_;  // a bit for each shared slot, set while it is free
  size_t freeShared_ = 0;
};

}  // namespace hushring
