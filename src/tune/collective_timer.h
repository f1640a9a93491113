// Timing what a communicator does. All ranks make the same calls, and all get the slowest rank's time, in microseconds.
#pragma once

#include "coll/communicator.h"
#include "coll/on_demand_gpu.h"

namespace hushring::tuning {

class CollectiveTimer {
 public:
  struct Effort {
    double batchMicroseconds;
    unsigned rounds;
  };

  enum class Among {
    kNode,     // each rank, with others of its node
    kOneRail,  // each node's first rank, with those of other nodes
    kAllRails  // likewise, each rank whose local index exists on every node
  };

  // `gpu` is null for host buffers.
  CollectiveTimer(Communicator& communicator, OnDemandGpu* gpu, uint64_t mostBytes, Effort effort);

  // The time to send `messages` of `bytes` each, spread over the next `peers`, and receive as many from the previous
  // ones.
  double exchange(Among among, uint32_t peers, uint32_t messages, uint64_t bytes);
  // The time to add two vectors of floats, at all ranks at once.
  double addition(uint64_t bytes);
  // Each method's time to sum floats. The methods take turns, and one that has fallen far behind sits out the later
  // rounds.
  std::vector<double> allreduces(uint64_t bytes, const std::vector<Method>& methods);

 private:
  using Body = std::function<void()>;

  std::vector<double> race(const std::vector<Body>& bodies);
  double batch(const Body& body, unsigned iterations);
  double greatest(double ours);
  void run(const Call& call, const CallBuffers& buffers);

  Communicator& communicator_;
  OnDemandGpu* const gpu_;
  const Effort effort_;
  const std::shared_ptr<uint8_t> input_, output_;
};

}  // namespace hushring::tuning
