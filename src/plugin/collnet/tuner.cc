#include "plugin/collnet/tuner.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/log.h"

namespace hushring::plugin {
namespace {

using nccl::Algorithm;
using nccl::Protocol;

// The link is not known, so CollNet must not lose on any of these, and must win on one.
constexpr std::array kLinkRates = {1.25, 12.5, 50.0};  // GB/s: 10, 100 and 400 Gbit/s
constexpr double kTie = 1.02, kWin = 0.9;

constexpr double kNetworkStepMicroseconds = 25;  // the link's latency, and a record's set-up at both ends
constexpr double kLocalStepMicroseconds = 3;
constexpr double kSealRate = 12;             // GB/s, of one core
constexpr double kSmallestChunk = 32 << 10;  // NCCL pads each leader's part to this

constexpr std::array kThroughCollNet = {Algorithm::kCollNetDirect, Algorithm::kCollNetChain, Algorithm::kNvls};
constexpr std::array kRivals = {Algorithm::kTree, Algorithm::kRing, Algorithm::kNvlsTree};

}  // namespace

struct CollNetTuner::Effort {
  double networkSteps, localSteps;
  double bytes;        // that the busiest node sends
  double sealers = 1;  // on a node

  double microseconds(double linkRate) const {
    return networkSteps * kNetworkStepMicroseconds + localSteps * kLocalStepMicroseconds +
           bytes / (1e3 * std::min(linkRate, sealers * kSealRate));
  }
};

CollNetTuner::CollNetTuner(size_t ranks, size_t nodes, bool masking)
    : nodes_(static_cast<double>(std::max<size_t>(nodes, 1))),
      local_(std::max(std::ceil(static_cast<double>(ranks) / nodes_), 1.0)),
      doublings_(std::bit_width(std::max<size_t>(nodes, 1) - 1)),
      masking_(masking) {}

CollNetTuner::Effort CollNetTuner::effortOf(Algorithm algorithm, Protocol protocol, double bytes) const {
  if (protocol == Protocol::kLl) bytes *= 2;
  if (protocol == Protocol::kLl128) bytes *= 128.0 / 120;
  if (algorithm == Algorithm::kRing) {
    const double ranks = nodes_ * local_;
    return {2 * (nodes_ - 1), 2 * (ranks - nodes_), 2 * bytes * (ranks - 1) / ranks};
  }
  // Two trees carry half each, and a node has children in only one.
  return {2 * doublings_, algorithm == Algorithm::kTree ? 2 * (local_ - 1) : 1, bytes * std::min(nodes_ / 2, 2.0)};
}

// The better of recursive doubling and of halving, then doubling. Handing over to the plugin costs a step.
double CollNetTuner::collNetMicroseconds(Algorithm algorithm, double bytes, double linkRate) const {
  const bool chain = algorithm == Algorithm::kCollNetChain;
  const double leaders = chain ? 1 : local_;
  const double localSteps = chain                           ? 2 * (local_ - 1)
                            : algorithm == Algorithm::kNvls ? 1
                                                            : std::min(local_ - 1, 1.0) * 2;
  const double padded = std::max(std::ceil(bytes / leaders / kSmallestChunk), 1.0) * kSmallestChunk * leaders;
  const double folds = std::has_single_bit(static_cast<size_t>(nodes_)) ? 0 : 1;
  const Effort doubling{doublings_ + folds + 1, localSteps, padded * doublings_, leaders};
  const Effort halving{2 * doublings_ + 1, localSteps, 2 * padded * (nodes_ - 1) / nodes_, leaders};
  return std::min(doubling.microseconds(linkRate), halving.microseconds(linkRate));
}

void CollNetTuner::adjustCosts(size_t bytes, std::span<Row> costs) noexcept {
  const auto available = [&](Algorithm algorithm, Protocol protocol) -> float* {
    const auto row = static_cast<size_t>(algorithm);
    float* const cost = row < costs.size() ? &costs[row][static_cast<int>(protocol)] : nullptr;
    return cost && *cost >= 0 ? cost : nullptr;
  };
  const auto offered = [&](Algorithm algorithm) { return available(algorithm, Protocol::kSimple); };
  if (nodes_ < 2) return;
  if (std::ranges::none_of(kThroughCollNet, offered)) {
    if (masking_ && !warned_.test_and_set()) {
      logWarning("NCCL has CollNet off for an allreduce of ", bytes,
                 " bytes, which is sealed with AES-GCM and not masked, in spite of HUSHRING_ALLREDUCE=hear");
    }
    return;
  }

  const float* best = nullptr;
  Effort rival{};
  for (const Algorithm algorithm : kRivals) {
    for (const Protocol protocol : {Protocol::kLl, Protocol::kLl128, Protocol::kSimple}) {
      const float* const cost = available(algorithm, protocol);
      if (!cost || (best && *best <= *cost)) continue;
      best = cost;
      rival = effortOf(algorithm, protocol, static_cast<double>(bytes));
    }
  }
  if (!best) return;  // NCCL_ALGO has left nothing else

  for (const Algorithm algorithm : kThroughCollNet) {
    float* const cost = offered(algorithm);
    if (!cost) continue;
    std::array<double, kLinkRates.size()> ratios{};
    std::ranges::transform(kLinkRates, ratios.begin(), [&](double rate) {
      return collNetMicroseconds(algorithm, static_cast<double>(bytes), rate) / rival.microseconds(rate);
    });
    const auto [least, most] = std::ranges::minmax(ratios);
    const bool wins = most <= kTie && least <= kWin;
    const auto ratio = static_cast<float>((least + most) / 2);
    *cost = masking_ ? *best * ratio / (1 + ratio) : wins ? *best * ratio : *best * 2 + 1;
  }
}

}  // namespace hushring::plugin
