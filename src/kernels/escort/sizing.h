// How many blocks, and so multiprocessors, a worker gets.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "base/settings.h"

namespace hushring::escort {

// For links that together carry `rate` GB/s each way, but at most a quarter of the GPU.
inline unsigned blocksForLinks(double rate, Cipher cipher, unsigned multiprocessors) {
  // GB/s of sealing and opening together, for each of 32 blocks on an H200. AES-256 takes a third longer.
  const double each = cipher == Cipher::kAes256Gcm ? 2.7 : 3.6;
  return static_cast<unsigned>(std::clamp<double>(std::ceil(2 * rate / each), 1, std::max(multiprocessors / 4, 1U)));
}

// A block has two groups, and a job is at least a segment. So more blocks than this would have nothing to do.
inline unsigned blocksForLaunch(uint64_t bytes, unsigned forLinks) {
  constexpr uint64_t kBytesPerBlock = 64 << 10;
  return static_cast<unsigned>(std::clamp<uint64_t>(bytes / kBytesPerBlock, 1, forLinks));
}

}  // namespace hushring::escort
