#include "tool/modes/pair.h"

namespace hushring::perf {
namespace {

class PingPong final : public Pair {
 public:
  PingPong(const Options& options, World& world) : Pair(options, world, options.maxBytes) {}

  void run(const Trial& trial, unsigned iterations) override {
    const Bytes ours(sent_.data(), trial.bytes()), theirs(received_.data(), trial.bytes());
    for (unsigned i = 0; i < iterations; ++i) {
      if (leads_) duplex_.send(ours, region_);
      duplex_.receive(theirs, region_);
      if (!leads_) duplex_.send(ours, region_);
    }
  }
};

}  // namespace

Plan planPingPong(const Options& options, World& world) {
  return {.contenders = {{"hushring", [&] { return std::make_unique<PingPong>(options, world); }}},
          .note = Pair::describe(options, world) + "; time is half a round trip; busbw is all pairs together",
          .legs = 2,
          .busFactor = world.size() / 2.0};
}

}  // namespace hushring::perf
