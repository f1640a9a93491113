// Memory on the host or on the current GPU.
#pragma once

#include <vector>

#include "kernels/cuda_handles.h"

namespace hushring::perf {

class Buffer {
 public:
  Buffer(size_t bytes, bool onDevice)
      : host_(onDevice ? 0 : bytes + 1), device_(onDevice ? allocateOnDevice<uint8_t>(bytes + 1) : nullptr) {}

  uint8_t* data() { return device_ ? device_.get() : host_.data(); }

  // Lets `write` set the first `bytes`.
  template <class Write>
  void produce(size_t bytes, Write write) {
    if (!device_) return write(Bytes(host_).first(bytes));
    host_.resize(bytes);
    write(Bytes(host_));
    checkCuda(cudaMemcpy(data(), host_.data(), bytes, cudaMemcpyHostToDevice), "filling a buffer");
    checkCuda(cudaStreamSynchronize(nullptr), "filling a buffer");  // a copy from pageable memory may return early
  }

  // The first `bytes`, until the next call.
  ConstBytes contents(size_t bytes) {
    if (device_) {
      host_.resize(bytes);
      checkCuda(cudaMemcpy(host_.data(), data(), bytes, cudaMemcpyDeviceToHost), "reading a buffer");
    }
    return ConstBytes(host_).first(bytes);
  }

 private:
  std::vector<uint8_t> host_;
  DeviceMemory<uint8_t> device_;
};

}  // namespace hushring::perf
