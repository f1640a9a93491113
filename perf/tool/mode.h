// What a mode gives the sweep. Each is a file in modes/, and a line in the list below.
#pragma once

#include "tool/options.h"
#include "tool/values.h"
#include "tune/world.h"

namespace hushring::perf {

using tuning::reportFailure;
using tuning::World;

// One cell of the results table.
struct Trial {
  Values values;
  size_t count;  // of elements
  bool inPlace;

  size_t bytes() const { return count * values.type.bytes; }
};

// One rank's part. All ranks make the same calls in the same order.
class Benchmark {
 public:
  virtual ~Benchmark() = default;

  // Fills the input, and poisons the output.
  virtual void prepare(const Trial& trial) = 0;
  // Returns when all iterations are complete at this rank.
  virtual void run(const Trial& trial, unsigned iterations) = 0;
  // After prepare and one iteration.
  virtual uint64_t countWrong(const Trial& trial) = 0;
};

struct Plan {
  struct Contender {
    std::string name;
    std::function<std::unique_ptr<Benchmark>()> start;
  };

  // Several stand side by side in the table.
  std::vector<Contender> contenders;
  std::string note;         // for the heading: what the columns mean
  bool reduces = false;     // -o applies
  bool hasInPlace = false;  // shown beside out-of-place if there is one contender
  unsigned legs = 1;        // an iteration is this many of the transfers whose time is shown
  double busFactor = 1;     // busbw / algbw
  bool apart = false;       // each of several contenders needs a process of its own
  unsigned blocks = 1;      // a size is rounded down to this many equal blocks, and the count shown is a block's
  int root = -1;
};

struct Mode {
  const char *name, *summary;
  // Throws for options that the mode cannot honour. It must neither call CUDA nor start a thread.
  Plan (*plan)(const Options& options, World& world);
};

Plan planPingPong(const Options& options, World& world);
Plan planBandwidth(const Options& options, World& world);
Plan planCollective(const Options& options, World& world);
Plan planNccl(const Options& options, World& world);

inline constexpr Mode kModes[] = {
    {"pingpong", "latency of the sealed channel, between pairs of ranks", planPingPong},
    {"bandwidth", "one-way streams on the sealed channel, between pairs of ranks", planBandwidth},
    {"allreduce", "this and the next four are the collectives of the C API", planCollective},
    {"reduce_scatter", "a size is that of the input", planCollective},
    {"allgather", "a size is that of the output", planCollective},
    {"broadcast", "from the rank that -r names", planCollective},
    {"barrier", "one row, of size 0", planCollective},
    {"nccl", "a collective through NCCL: its own Socket network beside the plugin", planNccl},
};

}  // namespace hushring::perf
