#include "kernels/key_table.h"

#include <numeric>

namespace hushring {

KeyTable::KeyTable(size_t slots, Mailbox& mailbox)
    : mailbox_(mailbox),
      material_(allocatePinned<KeyMaterial>(slots)),
      cache_(allocateOnDevice<CachedKey>(slots)),
      slots_(slots),
      queue_(slots),
      released_(slots) {
  leaveOutOfCoreDumps(material_.get(), slots * sizeof(KeyMaterial));
  std::iota(queue_.begin(), queue_.end(), 0);
}

KeyTable::~KeyTable() {
  cudaDeviceSynchronize();  // no worker may run while the keys are wiped
  wipe(material_.get(), size() * sizeof(KeyMaterial));
  cudaMemset(cache_.get(), 0, size() * sizeof(CachedKey));
}

void KeyTable::describe(WorkerMemory& memory) const {
  memory.keyMaterial = material_.get();
  memory.keys = cache_.get();
}

std::optional<uint16_t> KeyTable::take(const TrafficKey& key) {
  if (taken_ == released_) return std::nullopt;
  const uint16_t slot = queue_[taken_ % size()];
  if (const auto job = slots_[slot].wipeJob; job && !mailbox_.hasFinished(*job)) return std::nullopt;
  ++taken_;
  slots_[slot] = {};

  KeyMaterial& material = material_[slot];
  std::memcpy(material.key, key.key().data(), key.key().size());
  std::memcpy(material.iv, key.iv.data(), key.iv.size());
  material.rounds = key.key().size() / 4 + 6;
  return slot;
}

void KeyTable::release(uint16_t slot) {
  if (slots_[slot].kept) return;
  wipe(&material_[slot], sizeof(KeyMaterial));
  slots_[slot].wipeJob = mailbox_.posted();
  const Job job{.key = slot, .kind = Job::kWipeKey};
  mailbox_.post({&job, 1});
  queue_[released_++ % size()] = slot;
}

}  // namespace hushring
