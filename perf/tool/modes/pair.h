// What the point-to-point modes share: rank r of the lower half is paired with rank r + size / 2.
#pragma once

#include "kernels/escort/monitor_threads.h"
#include "kernels/escort/runtime_calls.h"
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

  // With no kernel of NCCL's to escort, the sweeper launches a worker whenever there are jobs.
  struct Gpu {
    explicit Gpu(int device) : engine(device, settings().poolBytes) { engine.selfTest(); }

    DeviceEngine engine;
    escort::RuntimeCalls port{engine};
    escort::Escort escort{port, {}};
  };

  const unsigned rank_, peer_;
  const bool leads_;
  const Region region_;
  const std::unique_ptr<Gpu> gpu_;
  Buffer sent_, received_;
  const std::unique_ptr<escort::MonitorThreads> monitors_;
  Network network_;
  const std::unique_ptr<Workspace> gpuWorkspace_;
  tuning::Duplex duplex_;
};

}  // namespace hushring::perf
