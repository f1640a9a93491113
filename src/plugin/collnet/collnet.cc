#include "plugin/collnet/collnet.h"

#include <algorithm>
#include <climits>

#include "base/log.h"
#include "base/stats.h"
#include "nccl/broken_handle.h"
#include "nccl/quirks.h"
#include "nccl/variables.h"
#include "plugin/boundary.h"
#include "plugin/net.h"
#include "plugin/net_context.h"

namespace hushring::plugin::collnet {
namespace {

static_assert(sizeof(Member::Encoded) == nccl::kHandleBytes);

// Up to 2.22, whose ABI is 8, NCCL carries all but the last 8 bytes of a handle, and those may not be read. They travel
// in the place of the row's shared segment, which a leader does not have.
constexpr int kLastAbiWithShortHandles = 8;
constexpr size_t kTailBytes = 8, kTailAt = nccl::kHandleBytes - kTailBytes, kSegmentAt = sizeof(Handle::Encoded) + 22;

void packHandle(int abi, Member::Encoded& row) {
  if (abi <= kLastAbiWithShortHandles) std::swap_ranges(row.begin() + kTailAt, row.end(), row.begin() + kSegmentAt);
}

Member::Encoded unpackHandle(int abi, void* handle) {
  Member::Encoded row{};
  std::copy_n(&objectAt<uint8_t>(handle), abi <= kLastAbiWithShortHandles ? kTailAt : row.size(), row.begin());
  packHandle(abi, row);  // its own inverse
  return row;
}

// reduceSupport names no communicator, so while one failed group is open, CollNet is off for every communicator that is
// created.
std::atomic<int> failedGroups;

// NCCL's collComm: a Leader, or the error that kept this rank from joining the group.
class CollComm {
 public:
  CollComm(int abi, NetContext::CollListener& collListener, std::span<void* const> handles) {
    try {
      join(abi, collListener, handles);
    } catch (...) {
      failure_ = currentError();
      logWarning("CollNet is off for this communicator, whose allreduces will take NCCL's ring or tree, still sealed: ",
                 failure_->what());
      ++failedGroups;
    }
  }
  ~CollComm() {
    if (failure_) --failedGroups;
  }

  Leader* joined() { return leader_ ? &*leader_ : nullptr; }
  Leader& leader() { return failure_ ? throw Error(*failure_) : *joined(); }
  bool inherited() const { return mark_.inherited(); }

 private:
  void join(int abi, NetContext::CollListener& collListener, std::span<void* const> handles) {
    PendingGroup pending = collListener.take();
    MemberTable table;
    for (void* handle : handles) nccl::refuseBrokenHandle(table.emplace_back(unpackHandle(abi, handle)));
    leader_.emplace(std::move(pending), table);
  }

  const ForkMark mark_;
  std::optional<Leader> leader_;
  std::optional<Error> failure_;
};

// What NCCL knows as an mhandle.
struct Registration {
  Leader::Region region;
  nccl::Hold attachment;
};

// NCCL turns an average into a sum, and scales on the GPU.
bool canReduce(int type, int op) {
  return type >= 0 && type < static_cast<int>(kDataTypes) && op >= 0 && op <= static_cast<int>(ReduceOp::kMin);
}

void warnIfUntuned(const std::optional<nccl::NcclRelease>& release) {
  if (!release || !nccl::quirksOf(release).cannotTuneCollNet) return;
  logWarning("NCCL ", *release,
             " has no tuner that can choose CollNet, so HUSHRING_ALLREDUCE=hear masks only the allreduces that NCCL "
             "sends there by itself; the others are sealed with AES-GCM");
}

}  // namespace

Result init(int abi, void** context, uint64_t commId, nccl::Logger logger) {
  if (context) *context = nullptr;
  logThrough(logger);
  bool offered = false;
  const Result result = guarded([&] {
    const Process& process = Process::start(abi);
    offered = process.offersCollNet();
    if (offered && nccl::hearWanted()) warnIfUntuned(process.release());
  });
  return offered ? net::init(abi, context, commId, logger) : result;
}

Result devices(int* count) {
  *count = 0;
  return guarded([&] {
    if (Process::get().offersCollNet()) net::devices(count);
  });
}

Result listen(int abi, void* context, int device, void* handle, void** listener) {
  *listener = nullptr;
  return guarded([&] {
    auto& row = objectAt<Member::Encoded>(handle);
    *listener = &net::contextOf(context).listenCollNet(device, row);
    packHandle(abi, row);
  });
}

Result connect(int abi, void** handles, int members, int, void* listener, void** group) {
  *group = nullptr;
  return guarded([&] {
    if (!handles || members < 1 || members > static_cast<int>(kMaxRanks)) {
      throw Error(Error::kUsage, "a CollNet group needs 1 to ", kMaxRanks, " handles, and there are ",
                  handles ? members : 0);
    }
    *group = new CollComm(abi, objectAt<NetContext::CollListener>(listener), {handles, static_cast<size_t>(members)});
  });
}

Result closeListener(void* listener) {
  auto* collListener = static_cast<NetContext::CollListener*>(listener);
  return guarded([&] {
    if (collListener) collListener->owner.close(*collListener);
  });
}

Result closeGroup(void* group) {
  auto* comm = static_cast<CollComm*>(group);
  if (!comm || comm->inherited()) return Result::kSuccess;
  delete comm;
  writeStatsFile();  // the old versions have no finalize
  return Result::kSuccess;
}

Result reduceSupport(int type, int op, int* supported) {
  *supported = failedGroups == 0 && canReduce(type, op);
  return Result::kSuccess;
}

Result registerRegion(void* group, void* data, size_t bytes, int pointerType, void** region) {
  *region = nullptr;
  bool refused = false;
  const Result result = guarded([&] {
    Leader* const leader = objectAt<CollComm>(group).joined();
    const bool onDevice = pointerType == nccl::kDevicePointer;
    // Without a handle NCCL goes through its own buffer. Older releases offer the program's device memory to the host
    // engine too, and do the same after a failure, so that is no error to report.
    if (leader && leader->declines({data, bytes, onDevice})) {
      refused = !leader->takesDevicePointers();
      return;
    }
    if (onDevice ? leader && !leader->takesDevicePointers() : pointerType != nccl::kHostPointer) {
      throw Error(Error::kUsage, "memory of type ", pointerType, " was registered, which this engine does not take");
    }
    auto registration = std::make_unique<Registration>(Registration{{data, bytes, onDevice}});
    // Host memory too, since one buffer of an allreduce may be on the device and the other not.
    refused =
        leader && leader->gpu() && !net::attachOrWarn(*leader->gpu(), data, bytes, onDevice, registration->attachment);
    if (!refused) *region = registration.release();
  });
  return refused ? Result::kInvalidUsage : result;
}

Result deregisterRegion(void* group, void* region) {
  return guarded([&] {
    const std::unique_ptr<Registration> ending(static_cast<Registration*>(region));
    if (Leader* leader = group && ending ? objectAt<CollComm>(group).joined() : nullptr)
      leader->withdraw(ending->region);
  });
}

Result allreduce(void* group, void* input, void* output, int64_t count, int type, int op, void* inputRegion,
                 void* outputRegion, void** request) {
  *request = nullptr;
  return guarded([&] {
    if (!canReduce(type, op)) throw Error(Error::kUsage, "CollNet cannot reduce type ", type, " by operation ", op);
    if (count < 0 || count > INT_MAX / static_cast<int64_t>(sizeOf(static_cast<DataType>(type)))) {
      throw Error(Error::kUsage, "an allreduce of ", count, " elements is outside the limits of 0 and ", INT_MAX,
                  " bytes");
    }
    *request = objectAt<CollComm>(group).leader().allreduce(objectAt<Registration>(inputRegion).region, input,
                                                            objectAt<Registration>(outputRegion).region, output, count,
                                                            static_cast<DataType>(type), static_cast<ReduceOp>(op));
  });
}

// An allreduce is done only once its result is visible to the GPU.
Result flush(void*, void*, int, void*, void** request) {
  *request = nullptr;
  return Result::kSuccess;
}

Result test(void* request, int* done, int* bytes) {
  *done = 0;
  return guarded([&] {
    auto& pending = objectAt<Leader::Request>(request);
    const std::optional<uint64_t> size = objectAt<Leader>(pending.leader).test(pending);
    if (size && bytes) *bytes = static_cast<int>(*size);
    *done = size.has_value();
  });
}

}  // namespace hushring::plugin::collnet
