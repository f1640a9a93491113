// NCCL's profiler table, which is how the escort hears of each launch. NCCL carries on without a profiler that fails,
// so every entry reports success, and failures go through the engine.
#include <cstddef>

#include "base/log.h"
#include "base/nccl_abi.h"
#include "kernels/escort/launching_thread.h"
#include "nccl/escorted_gpu.h"
#include "nccl/node_engine.h"
#include "nccl/profiler_ref_check.h"
#include "nccl/variables.h"

namespace hushring::plugin {

using escort::CommState;
using escort::Escort;
using nccl::Result;

// The part of NCCL's descriptor that we read.
struct EventDescriptor {
  uint64_t type;
  void* parent;
  int rank;
  cudaStream_t stream;  // of a kKernelLaunch
};
static_assert(offsetof(EventDescriptor, stream) == 24);

namespace {

// An event's type is also its bit in the mask, and serves as its handle.
enum Event : uint64_t { kGroup = 0x1, kProxyControl = 0x20, kGroupApi = 0x100, kKernelLaunch = 0x800 };
constexpr int kProxySleeps = 15;

// After an error or an abort a proxy thread ends without going to sleep.
class ProxyThread {
 public:
  ~ProxyThread() { setAwake(false); }

  void serve(Escort& escort) { escort_ = &escort; }
  void setAwake(bool awake) {
    if (!escort_ || awake == awake_) return;
    awake_ = awake;
    awake ? escort_->proxyWakes() : escort_->proxySleeps();
  }

 private:
  Escort* escort_ = nullptr;
  bool awake_ = false;
};

thread_local ProxyThread thisProxy;
thread_local escort::LaunchingThread thisLauncher;

// Without the device engine the mask is empty, and NCCL reports nothing. It is one mask for the whole process.
Result init(void** context, uint64_t commId, int* mask, const char*, int nodes, int, int, nccl::Logger) noexcept {
  *context = nullptr;
  *mask = nccl::anyGpuEscorted() ? kGroup | kProxyControl | kGroupApi | kKernelLaunch : 0;
  try {
    nccl::ProfilerRefCheck::get().hookOpens(commId);
    if (Escort* const escort = nccl::currentEscort())
      *context = &escort->open(nodes > 1 && !nccl::NodeEngine::isHost(commId));
  } catch (const std::exception& error) {
    logWarning("a communicator's kernels will have no worker: ", error.what(), "; HUSHRING_ENGINE=host needs none");
  }
  return Result::kSuccess;
}

Result startEvent(void* context, void** handle, const EventDescriptor* event) noexcept {
  auto* const commState = static_cast<CommState*>(context);
  *handle = reinterpret_cast<void*>(event->type);
  if (event->type == kGroupApi) {
    thisLauncher.entersApi();
  } else if (event->type == kKernelLaunch && commState) {
    thisLauncher.beforeLaunch(*commState, event->stream);
  } else if (event->type == kProxyControl && commState) {
    thisProxy.serve(commState->escort());
  }
  return Result::kSuccess;
}

Result stopEvent(void* handle) noexcept {
  const auto type = reinterpret_cast<uint64_t>(handle);
  if (type == kKernelLaunch) thisLauncher.afterLaunch();
  if (type == kGroup) thisLauncher.postedProxyWork();
  if (type == kGroupApi) thisLauncher.leavesApi();
  return Result::kSuccess;
}

Result recordEventState(void* handle, int state, void*) noexcept {
  if (reinterpret_cast<uint64_t>(handle) == kProxyControl) thisProxy.setAwake(state != kProxySleeps);
  return Result::kSuccess;
}

Result finalize(void* context) noexcept {
  if (auto* const commState = static_cast<CommState*>(context)) commState->escort().close(*commState);
  return Result::kSuccess;
}

}  // namespace

struct ProfilerTable {
  const char* name;
  Result (*init)(void**, uint64_t, int*, const char*, int, int, int, nccl::Logger);
  Result (*startEvent)(void*, void**, const EventDescriptor*);
  Result (*stopEvent)(void*);
  Result (*recordEventState)(void*, int, void*);
  Result (*finalize)(void*);
};

extern "C" __attribute__((visibility("default")))
const ProfilerTable ncclProfiler_v5 = {nccl::kNetworkName, init, startEvent, stopEvent, recordEventState, finalize};

}  // namespace hushring::plugin
