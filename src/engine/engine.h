// The interface through which a channel seals and opens its payload, on CPU threads or in a kernel.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>

#include "crypto/hear_keys.h"
#include "crypto/segment.h"
#include "crypto/traffic_key.h"
#include "engine/hear/pass.h"
#include "engine/reduce.h"

namespace hushring {

// Consecutive segments of one message, each in its own staging slot. All but the last are full.
struct Chunk {
  uint8_t* plain = nullptr;  // the first segment's, at any alignment; sealing only reads it
  uint32_t bytes = 0;        // 1 to kMaxChunkSegments * kSegmentBytes
  uint64_t message = 0;
  uint32_t firstSegment = 0;
  bool endsMessage = false;
  std::array<uint16_t, kMaxChunkSegments> stagingSlots{};  // indices into the engine's staging
  bool polled = true;           // false promises that nothing reads `plain` before opening is done
  bool stagedOnDevice = false;  // they are adjacent, and index its staging in the GPU's memory instead

  uint32_t segments() const { return divideRoundingUp<uint32_t>(bytes, kSegmentBytes); }
  uint32_t segmentBytes(uint32_t i) const { return std::min<size_t>(kSegmentBytes, bytes - i * kSegmentBytes); }
  uint32_t position(uint32_t i) const {
    return (firstSegment + i) | (endsMessage && i + 1 == segments() ? kLastSegmentBit : 0);
  }
};

// Every method may be called from any thread, NCCL's proxies among them, so none makes a CUDA call or waits for one.
// start, compute and poll neither allocate nor block.
class Engine {
 public:
  enum class Operation { kSeal, kOpen };
  enum class Outcome { kPending, kDone, kForged, kRefused };  // only a hear::Pass can be refused
  using Ticket = uint64_t;

  // A traffic key in the engine's own form. It must outlive its jobs. Destroying it wipes every copy.
  class Key : public InSecretMemory {
   public:
    virtual ~Key() = default;
  };

  virtual ~Engine() = default;

  // A channel holds at most two keys of an engine at a time.
  virtual std::unique_ptr<Key> prepare(const TrafficKey& key) = 0;

  // Seals plaintext into the staging slots, or opens them. Opening stores a segment only once its tag has been checked,
  // writes each byte once, and writes the last 8 bytes of each 128-byte line after the others: NCCL's kernels poll
  // there. `ways` is how many threads or blocks should share the work, from 1 to the number of segments; with 0 the
  // host engine works on the calling thread. Returns nothing if the engine is full for now.
  virtual std::optional<Ticket> start(Operation operation, const Key& key, const Chunk& chunk, unsigned ways) = 0;

  // Copies, combines or divides buffers that the engine can reach, and chooses how many threads or blocks share the
  // work. Jobs run in any order. Throws if the arithmetic fails its check. Returns nothing if the engine is full for
  // now.
  virtual std::optional<Ticket> compute(const Arithmetic& arithmetic) = 0;

  // HEAR's keys, which take the room of two traffic keys and serve only for passes.
  virtual std::unique_ptr<Key> prepare(const hear::Keys& keys) = 0;
  // Runs a pass as compute does an Arithmetic. `keys` may be null for kFindExponents.
  virtual std::optional<Ticket> start(const hear::Pass& pass, const Key* keys) = 0;

  // Any outcome but kPending ends the ticket, and kDone means that the results are visible to the host and the GPU.
  // Throws if the engine has failed or stalled; the ticket must then still be cancelled.
  [[nodiscard]] virtual Outcome poll(Ticket ticket) = 0;

  // Ends the ticket within a bounded time. True means that nothing will touch the chunk's memory any more. After
  // false, which takes a broken device, its staging slots must never be used again.
  virtual bool cancel(Ticket ticket) noexcept = 0;

  // The most blocks or threads that can work at once.
  virtual unsigned width() const = 0;
};

}  // namespace hushring
