// HEAR's passes and keyless combinations on the calling thread.
#pragma once

#include "crypto/ctr.h"
#include "engine/engine.h"
#include "engine/hear/hash.h"

namespace hushring::hear {

// HEAR's keys, expanded for the host. Threads may use them concurrently.
struct HostKeys final : Engine::Key {
  explicit HostKeys(const Keys& keys, CipherLibrary library = ctrLibraryFor(fastestCipherLibrary()));
  ~HostKeys() override { wipe(&hash, sizeof hash); }

  std::unique_ptr<Ctr> masks;
  struct alignas(64) {
    uint64_t whole[kBlockCodewords];
    int32_t low[kBlockCodewords], high[kBlockCodewords];  // the same, in halves
  } hash;
};

// The pass must satisfy Pass::check().
[[nodiscard]] Engine::Outcome runOnHost(const Pass& pass, const HostKeys* keys, VectorUnit unit = widestVectorUnit());

}  // namespace hushring::hear
