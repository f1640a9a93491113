// Does the device engine's jobs on the CPU, with the copy helper bringing their operands from the GPU and back.
#pragma once

#include <functional>
#include <variant>

#include "engine/host_engine.h"
#include "kernels/helper/copy_helper.h"

namespace hushring::helper {

struct CipherWork {
  Engine::Operation operation;
  Chunk chunk;
};
using Work = std::variant<Arithmetic, CipherWork, hear::Pass>;

// The address of the staging slot of one of a chunk's segments. It may be device memory.
using SlotFinder = std::function<uint8_t*(const Chunk& chunk, uint32_t segment)>;

// Makes no CUDA call, and allocates only in prepare().
class HostRunner {
 public:
  HostRunner(CopyHelper& helper, SlotFinder slotOf);

  template <class Material>
  std::unique_ptr<Engine::Key> prepare(const Material& material) {
    return host_.prepare(material);
  }
  // Whether all of the work's memory is attached to the helper.
  bool reaches(const Work& work) const;

  // For one thread at a time. It stores only what a worker would: nothing that failed verification, and a polled chunk
  // in the order that NCCL's kernels need. Long work goes in slices, and ends early once `stop` is set. Throws if the
  // helper fails.
  Engine::Outcome run(const Work& work, const Engine::Key* key, const std::atomic<bool>& stop);

 private:
  class Transfers;

  Engine::Outcome runSlices(const CipherWork& work, const Engine::Key* key, const std::atomic<bool>& stop);
  Engine::Outcome runSlices(const Arithmetic& whole, const Engine::Key* key, const std::atomic<bool>& stop);
  Engine::Outcome runSlices(const hear::Pass& whole, const Engine::Key* key, const std::atomic<bool>& stop);
  Engine::Outcome finish(std::optional<Engine::Ticket> ticket);

  CopyHelper& helper_;
  const SlotFinder slotOf_;
  ThreadPool noThreads_{0};
  HostEngine host_;  // its staging is the first area of the shared memory
};

}  // namespace hushring::helper
