// Copies a key from its pinned slot to the cache in device memory, and from there to a group's shared memory. Every
// function is for the whole group.
#pragma once

#include "kernels/device/aes.cuh"
#include "kernels/device/group.cuh"

namespace hushring::device {

// Expands the key into `schedule`, in shared memory, and copies that to the cache.
__device__ inline void cacheSchedule(Aes aes, const KeyMaterial& material, KeySchedule& schedule, CachedKey& key) {
  if (Group::leads()) {
    const uint4* from = vectors(&material);
    const uint4 low = loadRelaxed(from), high = loadRelaxed(from + 1), ivAndRounds = loadRelaxed(from + 2);
    schedule = {{{low, high}}, {ivAndRounds.x, ivAndRounds.y, ivAndRounds.z}, ivAndRounds.w};
    aes.expandKey(schedule.roundKeys, schedule.rounds);
  }
  Group::sync();
  Group::forEachVector<KeySchedule>([&](unsigned i) { storeRelaxed(vectors(&key) + i, vectors(&schedule)[i]); });
}

// The group must then synchronise.
__device__ inline void loadSchedule(KeySchedule& schedule, const CachedKey& key) {
  Group::forEachVector<KeySchedule>([&](unsigned i) { vectors(&schedule)[i] = loadRelaxed(vectors(&key) + i); });
}

__device__ inline void wipeKey(CachedKey& key) {
  Group::forEachVector<CachedKey>([&](unsigned i) { storeRelaxed(vectors(&key) + i, {}); });
}

}  // namespace hushring::device
