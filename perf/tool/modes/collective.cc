#include <algorithm>
#include <hushring/hushring.hpp>

#include "base/settings.h"
#include "tool/buffer.h"
#include "tool/mode.h"

namespace hushring::perf {
namespace {

enum class Kind { kAllreduce, kReduceScatter, kAllgather, kBroadcast, kBarrier };
constexpr std::array<std::string_view, 5> kKindNames = {"allreduce", "reduce_scatter", "allgather", "broadcast",
                                                        "barrier"};

Comm join(const Options& options, const World& world) {
  const auto& [host, port] = world.address;
  const std::string address =
      host.find(':') == std::string::npos ? concat(host, ':', port) : concat('[', host, "]:", port);
  hushring_config config = HUSHRING_CONFIG_INIT;
  config.rank = static_cast<int>(world.rank());
  config.size = static_cast<int>(world.size());
  config.device = options.onDevice ? world.selectGpu() : -1;
  config.address = address.c_str();
  return Comm(config);
}

// All algorithms run on the same connections and buffers.
struct Shared {
  Shared(const Options& options, const World& world)
      : comm(join(options, world)),
        input(options.maxBytes, options.onDevice),
        output(options.maxBytes, options.onDevice) {}

  Comm comm;
  Buffer input, output;
};

class ApiCollective final : public Benchmark {
 public:
  ApiCollective(Kind kind, std::string algorithm, unsigned root, std::shared_ptr<Shared> shared)
      : kind_(kind),
        algorithm_(std::move(algorithm)),
        root_(root),
        shared_(std::move(shared)),
        rank_(shared_->comm.rank()) {}

  void prepare(const Trial& trial) override {
    shared_->comm.setAlgorithm(algorithm_.c_str());
    const auto poison = [](Bytes bytes) { std::ranges::fill(bytes, kPoison); };
    shared_->output.produce(trial.bytes(), poison);
    source(trial).produce(trial.bytes(), [&](Bytes bytes) {
      poison(bytes);
      trial.values.fill(kind_ == Kind::kAllgather ? block(bytes, rank_) : bytes, rank_);
    });
  }

  void run(const Trial& trial, unsigned iterations) override {
    Comm& comm = shared_->comm;
    const auto type = static_cast<hushring_type>(trial.values.type.ncclNumber);
    const auto op = static_cast<hushring_op>(trial.values.reduction.kind);
    const Bytes input(source(trial).data(), trial.bytes()), output(shared_->output.data(), trial.bytes());
    const size_t each = trial.count / comm.size();
    for (unsigned i = 0; i < iterations; ++i) {
      switch (kind_) {
        case Kind::kAllreduce:
          comm.allreduce(input.data(), output.data(), trial.count, type, op);
          break;
        case Kind::kReduceScatter:
          comm.reduceScatter(input.data(), block(output, rank_).data(), each, type, op);
          break;
        case Kind::kAllgather:
          comm.allgather(block(input, rank_).data(), output.data(), each, type);
          break;
        case Kind::kBroadcast:
          comm.broadcast(input.data(), output.data(), trial.count, type, static_cast<int>(root_));
          break;
        case Kind::kBarrier:
          comm.barrier();
      }
    }
  }

  uint64_t countWrong(const Trial& trial) override {
    const Values& values = trial.values;
    const ConstBytes result = shared_->output.contents(trial.bytes());
    if (kind_ == Kind::kAllreduce) return values.wrongInReduction(result);
    if (kind_ == Kind::kReduceScatter)
      return values.wrongInReduction(block(result, rank_), trial.count / values.ranks * rank_);
    if (kind_ == Kind::kBroadcast) return values.wrongInCopy(result, root_);
    uint64_t wrong = 0;
    for (unsigned rank = 0; rank < values.ranks; ++rank) wrong += values.wrongInCopy(block(result, rank), rank);
    return wrong;
  }

 private:
  Buffer& source(const Trial& trial) { return trial.inPlace ? shared_->output : shared_->input; }

  template <class Span>
  Span block(Span whole, unsigned rank) const {
    const size_t bytes = whole.size() / shared_->comm.size();
    return whole.subspan(rank * bytes, bytes);
  }

  const Kind kind_;
  const std::string algorithm_;
  const unsigned root_;
  const std::shared_ptr<Shared> shared_;
  const unsigned rank_;
};

std::string describeMasks() {
  const Settings& chosen = settings();
  if (!chosen.hear) return "";
  return concat(" for what HEAR cannot mask; ", chosen.verify ? "verified" : "not verified", "; reduced by ",
                chosen.aggregators.empty() ? "the ranks" : "HUSHRING_AGGREGATOR");
}

std::vector<std::string> algorithmsOf(const Options& options) {
  if (options.algorithms.empty()) return {std::string(nameOf(settings().algorithm))};
  if (std::ranges::count(options.algorithms, "all")) return {kAlgorithmNames.begin(), kAlgorithmNames.end()};
  return options.algorithms;
}

}  // namespace

Plan planCollective(const Options& options, World& world) {
  const auto kind = static_cast<Kind>(std::ranges::find(kKindNames, options.mode) - kKindNames.begin());
  if (options.root >= world.size()) {
    throw Error(Error::kUsage, "-r is ", options.root, ", and there are ", world.size(), " ranks");
  }
  const bool inBlocks = kind == Kind::kReduceScatter || kind == Kind::kAllgather;
  const double others = (world.size() - 1.0) / world.size();
  Plan plan{.note = concat(options.onDevice ? "device" : "host", " buffers; ", cipherName(settings().cipher),
                           " between nodes", kind == Kind::kAllreduce ? describeMasks() : ""),
            .reduces = kind == Kind::kAllreduce || kind == Kind::kReduceScatter,
            .hasInPlace = kind != Kind::kBarrier,
            .busFactor = kind == Kind::kAllreduce ? 2 * others
                         : inBlocks               ? others
                                                  : 1,
            .blocks = inBlocks ? world.size() : 1,
            .root = kind == Kind::kBroadcast ? static_cast<int>(options.root) : -1};
  const auto started = std::make_shared<std::weak_ptr<Shared>>();
  for (const std::string& algorithm : algorithmsOf(options)) {
    plan.contenders.push_back({kind == Kind::kAllreduce ? algorithm : "hushring", [=, &options, &world] {
                                 std::shared_ptr<Shared> shared = started->lock();
                                 if (!shared) *started = shared = std::make_shared<Shared>(options, world);
                                 return std::make_unique<ApiCollective>(kind, algorithm, options.root, shared);
                               }});
  }
  return plan;
}

}  // namespace hushring::perf
