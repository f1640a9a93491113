// Recognises NCCL's own buffers by the order in which it registers them, since no call says what a buffer is for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace hushring::nccl {

// On a connection for collectives NCCL first registers a buffer for each protocol: LL, LL128 and Simple. Without device
// pointers it cuts them from one allocation, in that order.
class HostLl128Buffer {
 public:
  void noteRegistered(const void* region, const void* data, size_t bytes, bool onDevice) {
    if (seen_ == kProtocols) return;
    const auto begin = reinterpret_cast<uintptr_t>(data);
    if (onDevice || (seen_ > 0 && begin != end_)) {
      seen_ = kProtocols;
      return;
    }
    end_ = begin + bytes;
    if (++seen_ == 2) second_ = region;
    if (seen_ == kProtocols) found_ = second_;
  }

  void noteDeregistered(const void* region) {
    seen_ = kProtocols;
    if (region == found_) found_ = nullptr;
  }

  bool is(const void* region) const { return region && region == found_; }

 private:
  static constexpr int kProtocols = 3;

  int seen_ = 0;
  uintptr_t end_ = 0;
  const void *second_ = nullptr, *found_ = nullptr;
};

// On a CollNet group NCCL first registers its one buffer over and over: for each channel, to send and to receive.
class CollNetBuffer {
 public:
  // Notes a registration, and returns whether the memory is the program's.
  bool registersProgramMemory(const void* data) {
    if (!own_ && std::exchange(last_, data) == data) own_ = data;
    return own_ && data != own_;
  }

 private:
  const void *last_ = nullptr, *own_ = nullptr;
};

}  // namespace hushring::nccl
