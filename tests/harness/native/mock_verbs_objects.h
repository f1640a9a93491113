// What the mock of libibverbs keeps behind each of that library's handles.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstddef>
#include <utility>
#include <vector>

#include "base/ring.h"

namespace mock_verbs {

inline constexpr size_t kDeepestQueue = 32, kLargestMessage = 516 << 10;

struct Region : ibv_mr {
  uint8_t* view;  // where the CPU reaches it
  bool onDevice() const { return view != addr; }
};

// A queue pair's receiving side, in its process's shared file. The peer puts a message here, and the owner's next poll
// takes it on to the posted buffer.
struct Inbox {
  enum State { kNew, kReady, kGone };
  static constexpr size_t kLargestPage = 65536;
  std::atomic<State> state;
  uint32_t depth;
  std::atomic<uint64_t> posted, arrived;
  uint32_t sizes[kDeepestQueue];
  uint8_t padding[kLargestPage - 24 - sizeof sizes];  // not alignas, as mmap aligns only to this machine's page
  uint8_t messages[kDeepestQueue][kLargestMessage];
};
static_assert(offsetof(Inbox, messages) == Inbox::kLargestPage && sizeof(Inbox) % Inbox::kLargestPage == 0);

struct Receive {
  uint64_t id;
  ibv_sge buffer;
};

struct QueuePair : ibv_qp {
  ibv_qp_cap limits;
  Inbox *inbox, *peer = nullptr;
  int peerDevice = 0;
  bool toItself = false, stuck = false;
  unsigned sending = 0;
  uint64_t taken = 0;
  hushring::Ring<Receive, kDeepestQueue> receives;
};

// A write to the GPU that has been reported, and that the GPU cannot see yet.
struct PostedWrite {
  uint8_t* to;
  std::vector<uint8_t> bytes;
};

struct CompletionQueue : ibv_cq {
  std::vector<QueuePair*> members;
  std::vector<std::pair<QueuePair*, ibv_wc>> sent;
  std::vector<PostedWrite> invisible;
};

}  // namespace mock_verbs
