// The 256 threads that work on one job.
#pragma once

#include "kernels/device/ptx.cuh"
#include "kernels/device/worker.h"

namespace hushring::device {

inline constexpr unsigned kWarpThreads = 32;
inline constexpr unsigned kGroupWarps = kGroupThreads / kWarpThreads;

struct Group {
  __device__ static unsigned index() { return threadIdx.x / kGroupThreads; }
  // The thread's index in its group. The read is volatile, or the compiler would hoist everything derived from it, for
  // every kind of job, out of the worker's loop and hold it in registers.
  __device__ static unsigned thread() {
    unsigned inBlock;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(inBlock));
    return inBlock % kGroupThreads;
  }
  __device__ static unsigned lane() { return threadIdx.x % kWarpThreads; }
  __device__ static bool leads() { return threadIdx.x % kGroupThreads == 0; }

  // A barrier for the group; barrier 0 is the block's. barrier.sync lets a warp arrive diverged, as the leader's does.
  __device__ static void sync() {
    static_assert(kGroupsPerBlock == 2);
    if (index() == 0) {
      asm volatile("barrier.sync 1, %0;" ::"n"(kGroupThreads) : "memory");
    } else {
      asm volatile("barrier.sync 2, %0;" ::"n"(kGroupThreads) : "memory");
    }
  }

  // The XOR of every thread's value, with one barrier. Consecutive calls must use different `slots`.
  __device__ static uint4 xorAll(uint4 value, uint4 (&slots)[kGroupWarps]) {
    value = xorWarp(value);
    if (lane() == 0) slots[thread() / kWarpThreads] = value;
    sync();
    return xorWarp(lane() < kGroupWarps ? slots[lane()] : uint4{});
  }

  // Calls `body` with the index of each 16 bytes of a T, spread over the threads.
  template <class T, class Body>
  __device__ static void forEachVector(Body body) {
    static_assert(sizeof(T) % sizeof(uint4) == 0 && alignof(T) >= alignof(uint4));
#pragma unroll
    for (unsigned first = 0; first < sizeof(T) / sizeof(uint4); first += kGroupThreads) {
      if (first + thread() < sizeof(T) / sizeof(uint4)) body(first + thread());
    }
  }

  __device__ static uint4 xorWarp(uint4 v) {
    return {__reduce_xor_sync(~0U, v.x), __reduce_xor_sync(~0U, v.y), __reduce_xor_sync(~0U, v.z),
            __reduce_xor_sync(~0U, v.w)};
  }
};

template <class T>
__device__ inline uint4* vectors(T* object) {
  return reinterpret_cast<uint4*>(object);
}
template <class T>
__device__ inline const uint4* vectors(const T* object) {
  return reinterpret_cast<const uint4*>(object);
}

}  // namespace hushring::device
