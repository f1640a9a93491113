#include "plugin/collnet/scratch.h"

#include <map>
#include <mutex>

#include "kernels/cuda_handles.h"

namespace hushring::plugin {
namespace {

class Pool {
 public:
  using Kind = std::pair<int /*device, or -1 for the host*/, size_t /*bytes*/>;

  uint8_t* take(Kind kind) {
    const std::lock_guard lock(mutex_);
    const auto found = idle_.extract(kind);
    return found ? found.mapped() : nullptr;
  }
  void give(Kind kind, uint8_t* memory) {
    const std::lock_guard lock(mutex_);
    idle_.emplace(kind, memory);
  }

 private:
  std::mutex mutex_;
  std::multimap<Kind, uint8_t*> idle_;
};

}  // namespace

std::shared_ptr<uint8_t> Scratch::take(size_t bytes, bool onHost) const {
  if (!settingUp_) throw Error(Error::kInternal, "an allreduce needs ", bytes, " bytes of scratch, more than it has");
  static Pool& pool = *new Pool;  // NCCL's threads may outlive the static destructors
  Pool::Kind kind{-1, bytes};
  if (!onHost) checkCuda(cudaGetDevice(&kind.first), "cudaGetDevice");
  uint8_t* memory = pool.take(kind);
  if (!memory) {
    const RelaxedCaptureGuard relaxed;
    memory = onHost ? allocatePinned<uint8_t>(bytes).release() : allocateOnDevice<uint8_t>(bytes).release();
  }
  const std::shared_ptr<uint8_t> taken(memory, [kind](uint8_t* done) { pool.give(kind, done); });
  return {std::make_shared<std::pair<std::shared_ptr<uint8_t>, nccl::Hold>>(
              taken, nccl::attachMemory(*gpu_, memory, bytes, !onHost)),
          memory};
}

std::shared_ptr<uint8_t> Scratch::pin(Bytes) { throw Error(Error::kInternal, "leaders share no memory"); }

}  // namespace hushring::plugin
