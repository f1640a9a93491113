#include "tool/modes/pair.h"

#include "base/machine.h"
#include "base/stats.h"
#include "coll/device_staging.h"

namespace hushring::perf {

std::string Pair::describe(const Options& options, const World& world) {
  if (world.size() % 2 != 0) {
    throw Error(Error::kUsage, options.mode, " needs an even number of ranks, and not ", world.size());
  }
  return concat("pairs: ", world.size() / 2, "; ", options.onDevice ? "device" : "host", " buffers; ",
                cipherName(settings().cipher));
}

Pair::Pair(const Options& options, World& world, size_t bufferBytes)
    : rank_(world.rank()),
      peer_((rank_ + world.size() / 2) % world.size()),
      leads_(rank_ < peer_),
      region_{.onDevice = options.onDevice},
      network_(settings(), JobKey::fromSettings(settings()), world.ranks.interfaces(),
               CoreLimits::ofThisProcess().usable()),
      gpuWorkspace_(options.onDevice ? startGpu(world.selectGpu()) : nullptr),
      sent_(bufferBytes, options.onDevice),
      received_(bufferBytes, options.onDevice),
      duplex_(network_, gpu_ ? *gpuWorkspace_ : network_.hostWorkspace(), world.ranks, peer_) {
  startStats(settings());
  setStatsLabel("engine", gpu_ ? "device" : "host");
}

std::unique_ptr<Workspace> Pair::startGpu(int device) {
  const DeviceStagingPlan plan = network_.transport().planDeviceStaging(settings());
  gpu_ = std::make_unique<GpuRuntime>(
      device, GpuRuntime::Options{
                  .poolBytes = settings().poolBytes, .timeout = settings().timeout, .deviceStagingSlots = plan});
  return std::make_unique<Workspace>(gpu_->engine().staging(), network_.threadPool(), &gpu_->engine(),
                                     network_.exposure(), StagingGrowth(), stagingFor(plan, gpu_->gpuDirect()));
}

void Pair::prepare(const Trial& trial) {
  sent_.produce(trial.bytes(), [&](Bytes bytes) { trial.values.fill(bytes, rank_); });
  received_.produce(trial.bytes(), [](Bytes bytes) { std::ranges::fill(bytes, kPoison); });
}

uint64_t Pair::countWrong(const Trial& trial) {
  return trial.values.wrongInCopy(received_.contents(trial.bytes()), peer_);
}

}  // namespace hushring::perf
