// NCCL 2.28 to 2.31 give up a reference to their profiler for each communicator that they free, even one whose creation
// failed before it took one. They then drop our hook while others are open. Nothing can prevent that, so this class
// detects it and warns.
#pragma once

#include <map>
#include <mutex>
#include <utility>

#include "base/log.h"
#include "nccl/quirks.h"

namespace hushring::nccl {

class ProfilerRefCheck {
 public:
  static ProfilerRefCheck& get() {
    static ProfilerRefCheck& instance = *new ProfilerRefCheck;  // NCCL's threads may outlive the static destructors
    return instance;
  }

  void netOpens(const void* context, uint64_t commId, const std::optional<NcclRelease>& release) {
    if (!quirksOf(release).miscountsProfilerReferences) return;
    const std::lock_guard lock(mutex_);
    unhooked_[context] = commId;
  }

  void hookOpens(uint64_t commId) {
    const std::lock_guard lock(mutex_);
    std::erase_if(unhooked_, [&](const auto& entry) { return entry.second == commId; });
  }

  void netCloses(const void* context) {
    const std::lock_guard lock(mutex_);
    if (!unhooked_.erase(context) || std::exchange(warned_, true)) return;
    logWarning(
        "after a communicator that failed to start, this NCCL can drop the hook that launches the device engine's "
        "worker, and a blocking CUDA call then stalls; restart the process, or use NCCL 2.32 or HUSHRING_ENGINE=host");
  }

 private:
  std::mutex mutex_;
  std::map<const void*, uint64_t> unhooked_;
  bool warned_ = false;
};

}  // namespace hushring::nccl
