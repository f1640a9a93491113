#include <cstdio>
#include <filesystem>

#include "base/file.h"
#include "base/log.h"
#include "coll/runtime.h"
#include "coll/schedule/selection.h"
#include "tune/collective_timer.h"
#include "tune/tune.h"
#include "tune/world.h"

namespace hushring::tuning {
namespace {

using Among = CollectiveTimer::Among;

struct Extent {
  CollectiveTimer::Effort effort;
  uint64_t largest, longMessage, step;
};
// A longer allreduce runs as slices of 64 MiB.
constexpr Extent kFull{{5000, 9}, 64 << 20, 4 << 20, 4}, kQuick{{200, 1}, 64 << 10, 64 << 10, 64};
constexpr uint64_t kShortMessage = 16;
constexpr uint32_t kBurst = 8, kMostPeers = 16;
constexpr size_t kMostCandidates = 16;
// The model's choice is replaced only by a method that gains more than noise would.
constexpr double kRealGain = 1.03;

double gigabytesPerSecond(uint64_t bytes, double microseconds) {
  return std::max(1e-3 * static_cast<double>(bytes) / microseconds, 1e-3);
}

std::string describe(const Method& method) {
  std::string text(nameOf(method.algorithm));
  if (method.algorithm == Algorithm::kBruck) text += method.bruckShort ? " short" : " long";
  for (const uint32_t& factor : method.bruckFactors)
    text += concat(&factor == method.bruckFactors.data() ? ' ' : 'x', factor);
  return isMultiLeader(method.algorithm) ? concat(text, ", L=", method.leaders) : text;
}

// Every rank measures, and gets the same figures.
class CollectiveTuner {
 public:
  CollectiveTuner(const TuneOptions& options, World& world, Communicator& communicator, OnDemandGpu* gpu)
      : extent_(options.quick ? kQuick : kFull),
        world_(world),
        layout_(communicator.layout()),
        timer_(communicator, gpu, extent_.largest, extent_.effort) {}

  Profile run() {
    std::printf("Collectives on %u nodes with %u ranks in all\n", layout_.nodes(), layout_.ranks());
    measureRank();
    if (layout_.nodes() > 1) measureExchanges();
    measureAllreduces();
    return profile_;
  }

 private:
  struct ShortMessages {
    double latency, each;
  };

  ShortMessages timeShortMessages(Among among) {
    const double one = timer_.exchange(among, 1, 1, kShortMessage),
                 burst = timer_.exchange(among, 1, kBurst, kShortMessage);
    const double each = std::clamp((burst - one) / (kBurst - 1), 0.0, one);
    return {one - each, each};
  }

  void measureRank() {
    RankCost& rank = profile_.rank;
    const uint64_t bytes = extent_.longMessage;
    rank.reduceRate = gigabytesPerSecond(bytes, timer_.addition(bytes));
    std::printf("  adding: %.2f GB/s\n", rank.reduceRate);
    if (layout_.largestNode() == 1) return;
    const ShortMessages local = timeShortMessages(Among::kNode);
    rank.localLatency = local.latency;
    rank.localMessage = local.each;
    rank.copyRate = gigabytesPerSecond(2 * bytes, timer_.exchange(Among::kNode, 1, 1, bytes));
    std::printf("  within a node: %.2f us, %.2f us a message, copies at %.2f GB/s\n", local.latency, local.each,
                rank.copyRate);
  }

  void measureExchanges() {
    const uint64_t bytes = extent_.longMessage;
    const ShortMessages remote = timeShortMessages(Among::kOneRail);
    profile_.rank.message = remote.each;
    profile_.rank.sealedRate = gigabytesPerSecond(bytes, timer_.exchange(Among::kOneRail, 1, 1, bytes));
    // The speed that an interface reports need not be what the path carries.
    const double together =
        gigabytesPerSecond(layout_.smallestNode() * bytes, timer_.exchange(Among::kAllRails, 1, 1, bytes));
    if (!profile_.link) profile_.link = {remote.latency, std::max(together, profile_.rank.sealedRate)};
    std::printf("  between nodes: %.2f us, %.2f us a message, %.2f GB/s for a rank, %.2f GB/s for a node\n",
                remote.latency, remote.each, profile_.rank.sealedRate, together);

    profile_.exchanges.clear();
    std::printf("\nExchanges\n%6s %10s %12s\n", "peers", "bytes each", "measured us");
    for (uint32_t peers = 1; peers < layout_.nodes() && peers <= kMostPeers; peers *= 2) {
      for (uint64_t each = kShortMessage; each * peers <= bytes; each *= extent_.step) {
        std::printf("%6u %10lu %12.1f\n", peers, each,
                    profile_.exchanges[peers][each] = timer_.exchange(Among::kOneRail, peers, peers, each));
      }
    }
  }

  // Ranks may have started from different profiles, and all must race the same candidates.
  void measureAllreduces() {
    const LinkCost link = world_.ranks.allGather(profile_.link.value_or(LinkCost()))[0];
    profile_.rank = world_.ranks.allGather(profile_.rank)[0];
    std::erase_if(profile_.bestAllreduces, [&](const BestAllreduce& best) {
      return best.nodes == layout_.nodes() && best.ranks == layout_.ranks();
    });
    std::printf("\nAllreduce of floats\n%10s  %-24s %12s %12s %6s  %-24s %12s\n", "bytes", "the model's choice",
                "predicted us", "measured us", "error", "the fastest", "measured us");
    for (uint64_t bytes = kShortMessage; bytes <= extent_.largest; bytes *= extent_.step) {
      const Problem problem{.collective = Collective::kAllreduce, .count = bytes / sizeof(float), .ordered = true};
      std::vector<Method> methods = allreduceCandidates(problem, sizeof(float), layout_, profile_, link);
      const auto predict = [&](const Method& method) {
        return predictMicroseconds(problem, sizeof(float), method, layout_, profile_, link);
      };
      // On many nodes some would take minutes, or more scratch than there is.
      const double predicted = predict(methods[0]);
      std::erase_if(methods, [&](const Method& method) { return predict(method) > 4 * predicted + 100; });
      methods.resize(std::min(methods.size(), kMostCandidates));

      const std::vector<double> times = timer_.allreduces(bytes, methods);
      size_t winner = std::ranges::min_element(times) - times.begin();
      if (times[0] <= times[winner] * kRealGain) winner = 0;
      const Method& best = methods[winner];
      profile_.bestAllreduces.push_back(
          {layout_.nodes(), layout_.ranks(), bytes, best.algorithm, best.leaders, best.bruckShort, best.bruckFactors});
      std::printf("%10lu  %-24s %12.1f %12.1f %+5.0f%%  %-24s %12.1f\n", bytes, describe(methods[0]).c_str(), predicted,
                  times[0], 100 * (predicted / times[0] - 1), describe(best).c_str(), times[winner]);
    }
  }

  const Extent extent_;
  World& world_;
  const Layout& layout_;
  CollectiveTimer timer_;
  Profile profile_ = settings().profile.empty() ? Profile() : Profile::load(settings().profile);
};

int tuneAsRank(const TuneOptions& options, World& world) {
  if (world.rank() == 0) options.requireWritableOutput();
  if (world.rank() > 0 && !std::freopen("/dev/null", "w", stdout))
    throw Error(Error::kSystem, "/dev/null: ", describeErrno());
  const std::vector<unsigned> asked = world.ranks.allGather(2U * options.quick + options.onDevice);
  if (std::ranges::count(asked, asked[0]) != std::ssize(asked))
    throw Error(Error::kUsage, "the ranks were given different options");

  CommunicatorConfig config{
      .rank = world.rank(), .ranks = world.size(), .name = "hushring tune", .address = world.address};
  if (options.onDevice) config.device = world.selectGpu();
  const std::unique_ptr<Communicator> communicator = Runtime::get().join(config);
  OnDemandGpu* const gpu = config.device ? &Runtime::get().gpu(*config.device) : nullptr;
  const Profile profile = CollectiveTuner(options, world, *communicator, gpu).run();
  if (world.rank() == 0) {
    replaceFile(options.output, profile.json());
    logInfo("wrote the profile; use it with HUSHRING_PROFILE=", std::filesystem::absolute(options.output).string());
  }
  return 0;
}

}  // namespace

int tuneCollectives(const TuneOptions& options) {
  return runRanks("hushring tune --collectives " HUSHRING_VERSION, {options.nodes, options.ranksPerNode},
                  [&](World& world) { return tuneAsRank(options, world); });
}

}  // namespace hushring::tuning
