#include <unistd.h>

#include <cstdio>
#include <filesystem>

#include "base/file.h"
#include "base/log.h"
#include "base/machine.h"
#include "tune/engine_timing.h"
#include "tune/link_timing.h"
#include "tune/peer_bootstrap.h"
#include "tune/stopwatch.h"
#include "tune/tune.h"

namespace hushring::tuning {
namespace {

constexpr std::string_view kPurpose = "hushring tune " HUSHRING_VERSION;
// More sockets count as a faster link only if they gain more than noise would.
constexpr double kRealGain = 1.1;

void printHeading(const std::string& title) {
  std::printf("\n%s\n%10s %5s %13s %12s %7s\n", title.c_str(), "bytes", "ways", "predicted us", "measured us", "error");
}

void printCheck(uint64_t bytes, unsigned ways, double predicted, double measured) {
  std::printf("%10lu %5u %13.1f %12.1f %+6.0f%%\n", bytes, ways, predicted, measured, 100 * (predicted / measured - 1));
}

class Tuner {
 public:
  explicit Tuner(const TuneOptions& options) : options_(options) { settings_.profile.clear(); }

  void run() {
    options_.requireWritableOutput();
    const bool alone = options_.listen.empty() && options_.connect.empty();
    const JobKey key = alone ? JobKey::generate() : JobKey::fromSettings(settings_);
    const std::vector<Interface> interfaces = alone ? std::vector<Interface>() : configuredInterfaces();
    if (options_.gpu) gpuName(*options_.gpu);
    std::optional<PlainBootstrap> ranks;
    if (!alone) ranks = bootstrapWithPeer(kPurpose, options_.listen, options_.connect, settings_.timeout);

    Network untuned(settings_, key, interfaces, cores_);
    if (ranks) {
      Duplex peer(untuned, untuned.hostWorkspace(), *ranks, leads() ? 1 : 0);
      quick_ = peer.exchange(quick_) || quick_;
      // In turn, as the two may share a machine.
      for (const bool turn : {true, false}) {
        if (turn == leads()) measureEngines(untuned.threadPool());
        ranks->barrier();
      }
      const bool fabric = untuned.rails(0).transport.fabric != nullptr;
      if (peer.exchange(fabric) && fabric) {
        logInfo("the transport is ", untuned.describeTransport(), ", so the NIC's own speed stands for the link");
      } else {
        measureLink(peer, interfaces[0]);
      }
    } else {
      measureEngines(untuned.threadPool());
      logInfo("no peer, so the profile leaves the link out; see --listen and --connect");
    }

    replaceFile(options_.output, profile_.json());
    settings_.profile = std::filesystem::absolute(options_.output);
    if (ranks) {
      Network tuned(settings_, key, interfaces, cores_);
      checkMessages(tuned, *ranks);
    }
    logInfo("wrote the profile; use it with HUSHRING_PROFILE=", settings_.profile);
  }

 private:
  bool leads() const { return options_.connect.empty(); }
  unsigned repeats(unsigned full) const { return quick_ ? std::max(full / 100, 1U) : full; }

  void measureEngines(ThreadPool& threadPool) {
    logInfo("timing a record's fixed cost");
    record_ = RecordCost::measure(repeats(5000));
    std::printf("A record costs each end %.2f us for its header and %.2f us for its system call.\n", record_.header,
                record_.systemCall);

    logInfo("timing the host engine");
    adopt(concat("Host engine: ", cipherName(settings_.cipher), " by ", cipherLibraryName(fastestCipherLibrary()),
                 ", threads: ", threadPool.helpers() + 1),
          timeHost(threadPool, settings_.cipher, record_, repeats(1000)), profile_.host);

    if (settings_.engine == EngineChoice::kHost && !options_.gpu) return;
    try {
      const int gpu = options_.gpu.value_or(0);
      const std::string name = gpuName(gpu);
      logInfo("timing the device engine on ", name);
      adopt(concat("Device engine: ", cipherName(settings_.cipher), " on ", name),
            timeDevice(gpu, settings_.cipher, record_, repeats(100)), profile_.device);
    } catch (const Error& error) {
      if (options_.gpu || settings_.engine == EngineChoice::kDevice) throw;
      logInfo("the device engine keeps its defaults: ", error.what());
    }
  }

  void adopt(const std::string& title, const EngineTimes& times, EngineCost& cost) const {
    cost = fit(times.fitted, record_.total(), cost);
    const bool several = std::ranges::max(times.fitted, {}, &SealSample::ways).ways > 1;
    std::printf("\n%s\n", title.c_str());
    for (size_t i = 0; i < cost.classes.size(); ++i) {
      const SealCost& each = cost.classes[i];
      std::printf("  %-6s  a = %.2f us, A = %.2f GB/s, B = %.2f GB/s%s\n", EngineCost::kClassNames[i], each.setUp,
                  each.firstRate, each.addedRate, several ? "" : " (assumed)");
    }
    printHeading("One chunk, at sizes that the fit has not seen");
    for (const SealSample& sample : times.heldOut) {
      printCheck(sample.bytes, sample.ways, cost.microseconds(sample.bytes, sample.ways), sample.microseconds);
    }
  }

  void measureLink(Duplex& peer, const Interface& interface) {
    logInfo("timing the link on ", interface.name);
    LinkTimer timer(peer, leads(), interface.address, settings_);
    // Tenc already has each end's system call.
    LinkCost link{.latency = std::max(timer.halfRoundTrip(repeats(1000)) - 2 * record_.systemCall, 0.0), .rate = 0};
    const unsigned most = std::min({cores_, peer.exchange(cores_), kMaxSockets});
    std::printf("\nLink on %s\n", interface.name.c_str());
    for (unsigned sockets = 1; sockets <= most; sockets *= 2) {
      std::vector<double> rates(quick_ ? 1 : 5);
      for (double& rate : rates) rate = timer.rate(sockets, std::chrono::milliseconds(quick_ ? 20 : 200));
      const double rate = median(rates);
      std::printf("  sockets: %u, %.2f GB/s\n", sockets, rate);
      if (sockets == 1) profile_.socketRate = rate;
      if (rate > link.rate * kRealGain) link.rate = rate;
    }
    std::printf("  alpha = %.1f us, 1 / beta = %.2f GB/s\n", link.latency, link.rate);
    profile_.link = link;
  }

  void checkMessages(Network& network, PlainBootstrap& ranks) const {
    logInfo("timing sealed messages under the new profile");
    Duplex peer(network, network.hostWorkspace(), ranks, leads() ? 1 : 0);
    const LinkCost link = network.link(0);
    const ChunkSizer chunkSizer(ChunkSizer::Place::kHost, profile_.host, link, network.threadPool().helpers() + 1);
    printHeading("One message to the peer, on the host engine");
    for (const uint64_t kib : {1, 64, 512, 4096}) {
      const Cut cut = chunkSizer.choose(kib << 10, 1);
      printCheck(kib << 10, std::max(cut.ways, 1U), predictMicroseconds(profile_.host, link, kib << 10, cut),
                 timeMessage(peer, leads(), kib << 10, repeats(kib < 512 ? 500 : 50)));
    }
  }

  const TuneOptions& options_;
  Settings settings_ = settings();
  const unsigned cores_ = CoreLimits::ofThisProcess(std::max(options_.ranksPerNode, 1U)).usable();
  bool quick_ = options_.quick;
  RecordCost record_;
  Profile profile_;
};

}  // namespace

void TuneOptions::requireWritableOutput() const {
  const std::filesystem::path file = output;
  std::error_code ignored;
  if (!file.has_filename() || file == "-" || (exists(file, ignored) && !is_regular_file(file, ignored))) {
    throw Error(Error::kUsage, "the profile must go to a regular file, and \"", file.string(), "\" is not one");
  }
  if (access(absolute(file).parent_path().c_str(), W_OK) != 0) {
    throw Error(Error::kUsage, "cannot write ", file.string(), ": ", describeErrno());
  }
}

int tune(const TuneOptions& options) {
  setlinebuf(stdout);
  if (options.collectives) return tuneCollectives(options);
  Tuner(options).run();
  return 0;
}

}  // namespace hushring::tuning
