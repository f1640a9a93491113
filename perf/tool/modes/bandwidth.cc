#include "tool/modes/pair.h"
#include "tune/stopwatch.h"

namespace hushring::perf {
namespace {

// Messages in flight, each in a slot of its own: as many as NCCL has, or fewer if they are large.
constexpr size_t kDepth = 8, kWindowBytes = 64 << 20;

size_t windowFor(const Options& options) {
  return std::clamp(kWindowBytes, options.maxBytes, kDepth * options.maxBytes);
}

class Bandwidth final : public Pair {
 public:
  Bandwidth(const Options& options, World& world)
      : Pair(options, world, windowFor(options)), windowBytes_(windowFor(options)) {}

  void run(const Trial& trial, unsigned iterations) override {
    const size_t bytes = trial.bytes(), depth = bytes ? std::min(windowBytes_ / bytes, kDepth) : kDepth;
    Channel& channel = leads_ ? duplex_.out() : duplex_.in();
    uint8_t* const slots = (leads_ ? sent_ : received_).data();
    std::array<Channel::Request*, kDepth> requests{};
    for (size_t posted = 0, done = 0; done < iterations; ++done) {
      tuning::spinUntil([&] {
        if (posted < std::min<size_t>(iterations, done + depth)) {
          const size_t slot = posted % depth;
          requests[slot] = channel.post(region_, slots + slot * bytes, bytes, 0);
          if (requests[slot]) ++posted;
        }
        return done < posted && channel.test(*requests[done % depth]);
      });
    }
    // A send is done once the kernel has it, so the sender waits to hear that all has arrived.
    leads_ ? duplex_.receive({}) : duplex_.send({});
  }

  uint64_t countWrong(const Trial& trial) override { return leads_ ? 0 : Pair::countWrong(trial); }

 private:
  const size_t windowBytes_;
};

}  // namespace

Plan planBandwidth(const Options& options, World& world) {
  return {.contenders = {{"hushring", [&] { return std::make_unique<Bandwidth>(options, world); }}},
          .note = Pair::describe(options, world) + "; algbw is one pair's; busbw is all pairs together",
          .busFactor = world.size() / 2.0};
}

}  // namespace hushring::perf
