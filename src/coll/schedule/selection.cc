#include "coll/schedule/selection.h"

namespace hushring {

Method chooseMethod(const Problem& problem, size_t elementBytes, Algorithm algorithm, const Layout& layout,
                    const Profile&, const LinkCost&) {
  if (problem.collective != Collective::kAllreduce) return {Algorithm::kBruck};
  const bool small = problem.count * elementBytes <= 32 << 10;
  if (algorithm == Algorithm::kAuto) algorithm = small ? Algorithm::kRd : Algorithm::kMlRing;
  return {algorithm, layout.smallestNode(), small && algorithm == Algorithm::kBruck};
}

}  // namespace hushring
