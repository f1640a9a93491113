#include "coll/schedule/selection.h"

#include <limits>

#include "coll/schedule/cost_model.h"

namespace hushring {
namespace {

using namespace scheduling;

// Each peer costs a connection.
constexpr uint32_t kMaxFactor = 16;
constexpr double kNever = std::numeric_limits<double>::infinity();

using enum Algorithm;
constexpr std::array kByPreference = {kRd, kSlRd, kSlRs, kSlA, kMlRd, kMlRs, kMlRing, kBruck, kRs, kRing};

// The cheapest factors for the shift between nodes. A step's cost depends only on its factor and distance.
class LongFactors {
 public:
  LongFactors(const CostModel& model, uint32_t nodes, uint32_t leaders)
      : model_(model), nodes_(nodes), leaders_(leaders), best_(nodes) {}

  std::vector<uint32_t> find() {
    std::vector<uint32_t> factors;
    for (uint32_t distance = 1; distance < nodes_; distance *= factors.back()) factors.push_back(from(distance).factor);
    return factors;
  }

 private:
  struct Rest {
    uint32_t factor = 0;
    double time = kNever;
  };

  Rest from(uint32_t distance) {
    if (distance >= nodes_) return {.time = 0};
    Rest& best = best_[distance];
    if (best.factor != 0) return best;
    for (uint32_t factor = 2; factor <= kMaxFactor && (factor - 1) * distance < nodes_; ++factor) {
      const double time = model_.shiftStep({distance, factor - 1}, leaders_) + from(distance * factor).time;
      if (factor == 2 || time < best.time) best = {factor, time};
    }
    return best;
  }

  const CostModel& model_;
  uint32_t nodes_, leaders_;
  std::vector<Rest> best_;  // by distance
};

// Merges the primes of `nodes`, largest first, into digits of up to `target`. A larger prime takes several steps.
std::vector<uint32_t> shortFactors(uint32_t nodes, uint32_t target) {
  std::vector<uint32_t> primes, factors;
  for (; nodes > 1; nodes /= primes.back()) primes.push_back(leastPrimeFactor(nodes));
  const auto large = std::ranges::upper_bound(primes, target);
  for (auto prime = std::make_reverse_iterator(large); prime != primes.rend(); ++prime) {
    const auto room = std::ranges::find_if(factors, [&](uint32_t factor) { return factor * *prime <= target; });
    (room == factors.end() ? factors.emplace_back(1) : *room) *= *prime;
  }
  for (auto prime = large; prime != primes.end(); ++prime) {
    for (const Stride stride : stridesOf(*prime, {&target, 1})) factors.push_back(stride.peers + 1);
  }
  return factors;
}

// The method that was measured fastest at the nearest size, if that size is within a factor of 4.
std::optional<Method> measuredBest(double bytes, const Layout& layout, const Profile& profile) {
  double nearest = 4;
  std::optional<Method> method;
  for (const BestAllreduce& best : profile.bestAllreduces) {
    if (best.nodes != layout.nodes() || best.ranks != layout.ranks() || best.leaders > layout.smallestNode()) continue;
    const double ratio = std::max(bytes / best.bytes, best.bytes / bytes);
    if (ratio >= nearest) continue;
    nearest = ratio;
    method = {best.algorithm, best.leaders, best.bruckShort, best.bruckFactors};
  }
  return method;
}

// Calls consider(method) for each set of parameters worth trying with the algorithm.
template <class Consider>
void forEachMethod(Algorithm algorithm, const CostModel& model, const Layout& layout, Consider consider) {
  const uint32_t nodes = layout.nodes(), most = isMultiLeader(algorithm) ? layout.smallestNode() : 1;
  for (uint32_t leaders = most; leaders > 0; leaders /= 2) {
    if (algorithm != Algorithm::kBruck) {
      consider({algorithm, leaders});
      continue;
    }
    consider({algorithm, leaders, false, LongFactors(model, nodes, leaders).find()});
    for (uint32_t target = 2; model.collective() == Collective::kAllreduce && target <= std::min(nodes, kMaxFactor);
         ++target) {
      consider({algorithm, leaders, true, shortFactors(nodes, target)});
    }
  }
}

}  // namespace

Method chooseMethod(const Problem& problem, size_t elementBytes, Algorithm algorithm, const Layout& layout,
                    const Profile& profile, const LinkCost& link) {
  const CostModel model(problem, elementBytes, layout, profile, link);
  const bool allreduce = model.collective() == Collective::kAllreduce;
  if (allreduce && algorithm == Algorithm::kAuto) {
    if (const auto measured = measuredBest(model.bytes(), layout, profile)) return *measured;
  }

  std::optional<Method> best;
  double bestTime = kNever;
  const auto consider = [&](Method method) {
    constexpr double kTie = 1 - 1e-9;  // where two algorithms give the same schedule, the first wins
    const double time = model.predict(method);
    if (best && !(time < bestTime * kTie)) return;
    best = std::move(method);
    bestTime = time;
  };
  if (!allreduce) {
    for (const Algorithm each : {kMlRing, kBruck}) forEachMethod(each, model, layout, consider);
  } else if (algorithm != kAuto) {
    forEachMethod(algorithm, model, layout, consider);
  } else {
    for (const Algorithm each : kByPreference) forEachMethod(each, model, layout, consider);
  }
  return best.value_or(Method());
}

std::vector<Method> allreduceCandidates(const Problem& problem, size_t elementBytes, const Layout& layout,
                                        const Profile& profile, const LinkCost& link) {
  const CostModel model(problem, elementBytes, layout, profile, link);
  std::vector<Method> methods;
  for (const Algorithm each : kByPreference) {
    forEachMethod(each, model, layout, [&](Method method) {
      const bool sameAsSingleLeader = method.leaders == 1 && (each == kMlRd || each == kMlRs);
      if (!sameAsSingleLeader && std::ranges::count(methods, method) == 0) methods.push_back(std::move(method));
    });
  }
  std::ranges::stable_sort(methods, {}, [&](const Method& method) { return model.predict(method); });
  return methods;
}

double predictMicroseconds(const Problem& problem, size_t elementBytes, const Method& method, const Layout& layout,
                           const Profile& profile, const LinkCost& link) {
  validate(problem, method, layout);
  return CostModel(problem, elementBytes, layout, profile, link).predict(method);
}

}  // namespace hushring
