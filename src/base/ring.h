// A queue of fixed capacity whose elements stay in place and are reused.
#pragma once

#include <array>
#include <cstddef>

namespace hushring {

template <class T, size_t kCapacity>
class Ring {
 public:
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  bool full() const { return size_ == kCapacity; }

  // Counts from the oldest. Index size() is the element that push() would return.
  T& operator[](size_t index) { return items_[(first_ + index) % kCapacity]; }

  T& push() { return (*this)[size_++]; }
  void pop() {
    first_ = (first_ + 1) % kCapacity;
    --size_;
  }

 private:
  std::array<T, kCapacity> items_{};
  size_t first_ = 0, size_ = 0;
};

}  // namespace hushring
