// How the ranks of a tool find each other and exchange values: a star around rank 0. It is neither sealed nor trusted.
#pragma once

#include <type_traits>

#include "net/transport/tcp/interfaces.h"
#include "tune/plain_socket.h"

namespace hushring::tuning {

class PlainBootstrap {
 public:
  // For rank 0. Only ranks with the same `purpose` are let in.
  PlainBootstrap(std::string_view purpose, unsigned size, ListeningSocket listening, Timeout timeout);
  // For the others.
  PlainBootstrap(std::string_view purpose, unsigned size, unsigned rank, const Address& root, Timeout timeout);

  unsigned rank() const { return rank_; }
  unsigned size() const { return size_; }

  // Every rank's value, in rank order. It waits for as long as the others live.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> allGather(const T& ours) {
    std::vector<T> all(size_, ours);
    share({reinterpret_cast<uint8_t*>(all.data()), size_ * sizeof(T)});
    return all;
  }
  void barrier() { allGather('.'); }
  // All ranks call it. Returns the interface that leads to the other machines if NCCL's variables allow it, and
  // otherwise the interfaces that those variables choose.
  std::vector<Interface> interfaces();

 private:
  void share(Bytes all);

  unsigned rank_, size_;
  std::vector<std::unique_ptr<Socket>> sockets_;  // at rank 0 to ranks 1 and up, and elsewhere to rank 0
};

}  // namespace hushring::tuning
