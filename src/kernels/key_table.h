// The slots in which workers find keys: the material in pinned memory, and its expansion in device memory.
#pragma once

#include <optional>
#include <vector>

#include "crypto/traffic_key.h"
#include "engine/engine.h"
#include "kernels/mailbox.h"

namespace hushring {

// The kind of job that does the operation under a key of this cipher.
inline Job::Kind cipherJob(Cipher cipher, Engine::Operation operation) {
  const bool seals = operation == Engine::Operation::kSeal;
  if (cipher == Cipher::kChaCha20Poly1305) return seals ? Job::kSealChaCha : Job::kOpenChaCha;
  return seals ? Job::kSeal : Job::kOpen;
}

// A slot goes from free to taken, then waits for its wipe job, and is free again. Callers serialise all methods, and
// only the constructor and the destructor call CUDA or allocate.
class KeyTable {
 public:
  KeyTable(size_t slots, Mailbox& mailbox);
  KeyTable(const KeyTable&) = delete;
  KeyTable& operator=(const KeyTable&) = delete;
  // Wipes what is left, since no worker may have come for the last wipe jobs.
  ~KeyTable();

  void describe(WorkerMemory& memory) const;
  size_t size() const { return slots_.size(); }

  // Returns nothing while every slot is taken or waits for its wipe.
  std::optional<uint16_t> take(const TrafficKey& key);
  // Wipes the pinned copy and posts the job that wipes the other. The mailbox must have room.
  void release(uint16_t slot);

  // Once a job has run to its end under a key, later ones need not expand it.
  bool isCached(uint16_t slot) const { return slots_[slot].cached; }
  void noteCached(uint16_t slot) { slots_[slot].cached = true; }
  // Never wipes or reuses the slot: a job that could not be cancelled may still read it, and a wiped key is known.
  void keepForever(uint16_t slot) { slots_[slot].kept = true; }

 private:
  struct Slot {
    bool cached = false, kept = false;
    std::optional<uint64_t> wipeJob;
  };

  Mailbox& mailbox_;
  PinnedMemory<KeyMaterial> material_;
  DeviceMemory<CachedKey> cache_;
  std::vector<Slot> slots_;
  std::vector<uint16_t> queue_;  // a ring of the slots that are not taken, the longest free first
  uint64_t taken_ = 0, released_;
};

}  // namespace hushring
