// Part of hushring/mpc.hpp: the memory of packed copies, which one transfer leaves to the next.
#ifndef HUSHRING_MPC_COPIES_HPP_
#define HUSHRING_MPC_COPIES_HPP_

#include <cuda_runtime_api.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace hushring {
inline namespace v1 {
namespace mpc {
namespace detail {

inline void checkCuda(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

class OnGpu {
 public:
  explicit OnGpu(int gpu) {
    checkCuda(cudaGetDevice(&previous_), "cudaGetDevice");
    checkCuda(cudaSetDevice(gpu), "selecting the stage's GPU, to copy a buffer's elements");
  }
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu() { cudaSetDevice(previous_); }

 private:
  int previous_ = 0;
};

// A copy of up to this size is in pinned host memory, where the CPU seals or opens it in less time than a launch takes.
constexpr size_t kSmallBytes = 4096;

struct Copy {
  bool onHost() const { return capacity == kSmallBytes; }

  void* data = nullptr;
  size_t capacity = 0;
};

// One stage's copies. It has no more of them on the GPU than were ever in use at once. Safe from any thread.
class Copies {
 public:
  Copies() = default;
  Copies(const Copies&) = delete;
  Copies& operator=(const Copies&) = delete;
  ~Copies() {
    for (const Copy& copy : idleOnGpu_) cudaFree(copy.data);
  }

  // The stream is one of the current GPU. The copy is ready for the work that is added to it from now on.
  Copy take(size_t bytes, cudaStream_t stream) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return bytes <= kSmallBytes ? takeOnHost() : takeOnGpu(bytes, stream);
  }

  // No stream may have work left on the copy, so that any other can use it next.
  void putBack(Copy copy) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (copy.onHost()) return idleOnHost_.push_back(copy);
    idleOnGpu_.insert(firstWithRoom(copy.capacity), copy);
  }

  // For the copy of a failed transfer, on which the stream may still have work. One on the host goes with its block.
  static void discard(Copy copy, cudaStream_t stream) noexcept {
    if (copy.data && !copy.onHost()) cudaFreeAsync(copy.data, stream);
  }

 private:
  struct FreeHost {
    void operator()(void* block) const noexcept { cudaFreeHost(block); }
  };

  Copy takeOnHost() {
    constexpr size_t kCopiesInBlock = 64;  // since pinning may wait for the whole GPU
    if (idleOnHost_.empty()) {
      void* block = nullptr;
      checkCuda(cudaHostAlloc(&block, kCopiesInBlock * kSmallBytes, cudaHostAllocMapped), "pinning packed copies");
      blocks_.push_back(std::unique_ptr<void, FreeHost>(block));
      for (size_t i = 0; i < kCopiesInBlock; ++i) {
        idleOnHost_.push_back({static_cast<char*>(block) + i * kSmallBytes, kSmallBytes});
      }
    }
    const Copy copy = idleOnHost_.back();
    idleOnHost_.pop_back();
    return copy;
  }

  Copy takeOnGpu(size_t bytes, cudaStream_t stream) {
    const auto fitting = firstWithRoom(bytes);
    if (fitting != idleOnGpu_.end()) {
      const Copy copy = *fitting;
      idleOnGpu_.erase(fitting);
      return copy;
    }
    if (!idleOnGpu_.empty()) {
      discard(idleOnGpu_.back(), stream);
      idleOnGpu_.pop_back();
    }
    Copy copy{nullptr, bytes};
    checkCuda(cudaMallocAsync(&copy.data, bytes, stream), "allocating a packed copy");
    return copy;
  }

  std::vector<Copy>::iterator firstWithRoom(size_t bytes) {
    return std::partition_point(idleOnGpu_.begin(), idleOnGpu_.end(),
                                [&](const Copy& copy) { return copy.capacity < bytes; });
  }

  std::mutex mutex_;
  std::vector<std::unique_ptr<void, FreeHost>> blocks_;
  std::vector<Copy> idleOnHost_, idleOnGpu_;  // the latter by rising capacity
};

}  // namespace detail
}  // namespace mpc
}  // namespace v1
}  // namespace hushring

#endif
