// What the point-to-point modes share: rank r of the lower half is paired with rank r + size / 2.
#pragma once

#include "kernels/escort/gpu_runtime.h"
#include "tool/buffer.h"
#include "tool/mode.h"
#include "tune/duplex.h"

namespace hushring::perf {

class Pair : public Benchmark {
 public:
  // Throws unless the ranks pair up. Returns a note on the pairs and their buffers.
  static std::string describe(const Options& options, const World& world);

  void prepare(const Trial& trial) final;
  uint64_t countWrong(const Trial& trial) override;

 protected:
  Pair(const Options& options, World& world, size_t bufferBytes);

  const unsigned rank_, peer_;
  const bool leads_;
  const Region region_;
  std::unique_ptr<GpuRuntime> gpu_;  // outlives the network, which may have registered its memory
  Network network_;
  const std::unique_ptr<Workspace> gpuWorkspace_;
  Buffer sent_, received_;
  tuning::Duplex duplex_;

 private:
  std::unique_ptr<Workspace> startGpu(int device);
};

}  // namespace hushring::perf
