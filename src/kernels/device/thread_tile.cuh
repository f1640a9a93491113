// Loads and stores one thread's part of a segment, which it holds in registers.
#pragma once

#include "kernels/device/group.cuh"

namespace hushring::device {

inline constexpr unsigned kAesBytes = 16;
inline constexpr unsigned kRowBytes = kGroupThreads * kAesBytes;
inline constexpr unsigned kRows = kSegmentBytes / kRowBytes;

// Thread t has the 16-byte blocks t, t + 256 and so on, one from each row, so a warp's accesses are whole lines. Whole
// blocks at aligned addresses move in one instruction. All others go through a loop, which keeps the rare path small.
class ThreadTile {
 public:
  // Reads each byte once. Past the segment's end the blocks hold zeros.
  __device__ ThreadTile(const uint8_t* segment, unsigned bytes)
      : remaining_(static_cast<int>(bytes - Group::thread() * kAesBytes)) {
    const uint8_t* from = segment + Group::thread() * kAesBytes;
    const int quick = quickBytes(from);
#pragma unroll
    for (unsigned row = 0; row < kRows; ++row) {
      blocks_[row] = {};
      if (hasWhole(row, quick)) blocks_[row] = loadRelaxed(vectors(from + row * kRowBytes));
    }
    forEachSlowRow(quick, [&](unsigned row, int count) {
      const uint8_t* block = from + row * kRowBytes;
      put(row, fromHalves(loadHalf(block, count), loadHalf(block + 8, count - 8)));
    });
  }

  __device__ bool has(unsigned row) const { return remaining_ > static_cast<int>(row * kRowBytes); }
  __device__ uint4 operator[](unsigned row) const { return blocks_[row]; }

  __device__ void add(unsigned row, uint4 pad) { blocks_[row] = blocks_[row] ^ pad; }
  __device__ void add(const uint4 (&keystream)[kRows]) {
#pragma unroll
    for (unsigned row = 0; row < kRows; ++row) blocks_[row] = blocks_[row] ^ keystream[row];
  }

  // Writes the blocks in no particular order, and pads a partial one with zeros again, as GHASH wants it.
  __device__ void storeAndPad(uint8_t* segment) {
    uint8_t* to = segment + Group::thread() * kAesBytes;
    const int quick = quickBytes(to);
#pragma unroll
    for (unsigned row = 0; row < kRows; ++row) {
      if (hasWhole(row, quick)) storeRelaxed(vectors(to + row * kRowBytes), blocks_[row]);
    }
    forEachSlowRow(quick, [&](unsigned row, int count) {
      const uint4 block = get(row);
      storeHalf(to + row * kRowBytes, lowHalf(block), count);
      storeHalf(to + row * kRowBytes + 8, highHalf(block), count - 8);
      put(row, fromHalves(firstBytes(lowHalf(block), count), firstBytes(highHalf(block), count - 8)));
    });
  }

  // For whole warps. Writes the blocks where NCCL's kernel may be polling: LL needs each 8 bytes to appear at once, and
  // LL128 the last 8 bytes of each 128 after the other 120. That kernel runs on this GPU, but from sm_90 on in another
  // memory synchronisation domain, which a fence of GPU scope does not reach.
  __device__ void publish(uint8_t* segment) const {
    uint8_t* to = segment + Group::thread() * kAesBytes;
    const int quick = quickBytes(to);
    const bool endsLine = Group::thread() % 8 == 7;
    const auto half = [&](unsigned row, unsigned i) { return reinterpret_cast<uint64_t*>(to + row * kRowBytes) + i; };
#pragma unroll
    for (unsigned row = 0; row < kRows; ++row) {
      if (hasWhole(row, endsLine ? 0 : quick)) storeRelaxed(vectors(to + row * kRowBytes), blocks_[row]);
      if (hasWhole(row, endsLine ? quick : 0)) storeRelaxed(half(row, 0), lowHalf(blocks_[row]));
    }
    forEachSlowRow(quick, [&](unsigned row, int count) {
      const uint4 block = get(row);
      storeHalf(to + row * kRowBytes, lowHalf(block), count);
      if (!endsLine) storeHalf(to + row * kRowBytes + 8, highHalf(block), count - 8);
    });

    __syncwarp();  // so that the fence covers the stores of the line's other seven lanes
    fenceSystem();
    if (!endsLine) return;
#pragma unroll
    for (unsigned row = 0; row < kRows; ++row) {
      if (hasWhole(row, quick)) storeRelaxed(half(row, 1), highHalf(blocks_[row]));
    }
    forEachSlowRow(
        quick, [&](unsigned row, int count) { storeHalf(to + row * kRowBytes + 8, highHalf(get(row)), count - 8); });
  }

 private:
  __device__ static bool isAligned(const void* address, unsigned bytes) {
    return reinterpret_cast<uintptr_t>(address) % bytes == 0;
  }
  __device__ int quickBytes(const uint8_t* address) const { return isAligned(address, kAesBytes) ? remaining_ : 0; }
  __device__ static bool hasWhole(unsigned row, int bytes) {
    return bytes >= static_cast<int>(row * kRowBytes + kAesBytes);
  }

  // Calls body(row, count) for the rows that `quick` leaves out. A count of more than 16 means 16.
  template <class Body>
  __device__ void forEachSlowRow(int quick, Body body) const {
#pragma unroll 1
    for (unsigned row = (quick + kRowBytes - kAesBytes) / kRowBytes; has(row); ++row) {
      body(row, remaining_ - static_cast<int>(row * kRowBytes));
    }
  }

  // Selects the row with conditional moves, because registers cannot be indexed at run time.
  __device__ uint4 get(unsigned row) const {
    uint4 block = blocks_[0];
#pragma unroll
    for (unsigned i = 1; i < kRows; ++i) block = choose(i == row, blocks_[i], block);
    return block;
  }
  __device__ void put(unsigned row, uint4 block) {
#pragma unroll
    for (unsigned i = 0; i < kRows; ++i) blocks_[i] = choose(i == row, block, blocks_[i]);
  }
  __device__ static uint4 choose(bool first, uint4 a, uint4 b) {
    return {first ? a.x : b.x, first ? a.y : b.y, first ? a.z : b.z, first ? a.w : b.w};
  }

  // These three take the first `count` of 8 bytes. A count past either end means none or all.
  __device__ static uint64_t firstBytes(uint64_t half, int count) {
    return count >= 8 ? half : count <= 0 ? 0 : half & ((uint64_t{1} << 8 * count) - 1);
  }

  __device__ static uint64_t loadHalf(const uint8_t* from, int count) {
    if (count >= 8 && isAligned(from, 4)) {
      const auto* words = reinterpret_cast<const uint32_t*>(from);
      return join(loadRelaxed(words), loadRelaxed(words + 1));
    }
    uint64_t half = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < count) half |= uint64_t{loadRelaxed(from + i)} << 8 * i;
    }
    return half;
  }

  __device__ static void storeHalf(uint8_t* to, uint64_t half, int count) {
    if (count >= 8 && isAligned(to, 8)) {
      storeRelaxed(reinterpret_cast<uint64_t*>(to), half);
    } else if (count >= 8 && isAligned(to, 4)) {
      storeRelaxed(reinterpret_cast<uint32_t*>(to), half);
      storeRelaxed(reinterpret_cast<uint32_t*>(to) + 1, half >> 32);
    } else {
#pragma unroll 1
      for (int i = 0; i < min(count, 8); ++i) storeRelaxed(to + i, half >> 8 * i);
    }
  }

  int remaining_;  // from this thread's first block to the segment's end
  uint4 blocks_[kRows];
};

}  // namespace hushring::device
