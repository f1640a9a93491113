// The state behind NCCL's collComm: this GPU's part in a group that has one GPU on each node.
#pragma once

#include "coll/communicator.h"
#include "nccl/buffers.h"
#include "nccl/device_mode.h"
#include "plugin/collnet/scratch.h"
#include "plugin/collnet/size_classes.h"

namespace hushring::plugin {

// What `listen` leaves for `connect`.
struct PendingGroup {
  Identity identity;  // without rank and size
  LocalMember local;
  Workspace& workspace;
  const nccl::Gpu* gpu;
  uint64_t commId;
  int device;  // for an inner CollNet
  size_t interface;
  double rate;  // as in nccl::escortKernels
};

// Safe from any thread.
class Leader {
 public:
  struct Region {
    const void* data;
    size_t bytes;
    bool onDevice;

    bool operator==(const Region&) const = default;
  };
  struct Request {
    Leader* leader = nullptr;  // while it is in use
    Region from{}, to{};
    Operation operation;
  };

  // Blocks until every member has confirmed the table, or for some multiple of HUSHRING_TIMEOUT.
  Leader(PendingGroup pending, const MemberTable& table);

  // Null, with no effect, while all requests are in use.
  Request* allreduce(const Region& from, const void* input, const Region& to, void* output, size_t count, DataType type,
                     ReduceOp op);
  // The size in bytes once it is done, which frees the request.
  std::optional<uint64_t> test(Request& request);
  // If a pending request uses the region, this ends them all, and the group with them.
  void withdraw(const Region& region);

  // Whether to decline a registration; call it for every one. NCCL cuts an allreduce of the program's registered memory
  // into different calls than one through its own buffer. No member can know that all the others take device pointers
  // and that their copy helpers can map their buffers, so the program's device memory is always declined.
  bool declines(const Region& region);

  // Null on the host engine.
  const nccl::Gpu* gpu() const { return gpu_; }
  bool takesDevicePointers() const { return gpu_; }
  bool inherited() const { return communicator_.inherited(); }

 private:
  static constexpr size_t kMaxRequests = 64;  // 8 steps for each of 8 groups of channels

  static Identity identify(PendingGroup& pending, const MemberTable& table);

  const nccl::Gpu* const gpu_;
  nccl::CollNetBuffer ncclBuffer_;
  nccl::Hold escort_;
  Scratch scratch_{gpu_};
  std::mutex mutex_;
  std::array<Request, kMaxRequests> requests_;
  Communicator communicator_;  // declared late, so that it is destroyed before the members that it uses
  SizeClasses classes_;
};

}  // namespace hushring::plugin
