// Choosing a method from the cost model, or from what `hushring tune` measured.
#pragma once

#include "base/profile.h"
#include "coll/schedule/schedule.h"

namespace hushring {

// A function of its arguments alone, on any machine. Every rank passes rank 0's profile and link, so all decide alike.
// With an `algorithm` other than kAuto, an allreduce uses it and only its parameters are chosen.
Method chooseMethod(const Problem& problem, size_t elementBytes, Algorithm algorithm, const Layout& layout,
                    const Profile& profile, const LinkCost& link);

// The allreduces that chooseMethod weighs, from the cheapest by the model to the dearest.
std::vector<Method> allreduceCandidates(const Problem& problem, size_t elementBytes, const Layout& layout,
                                        const Profile& profile, const LinkCost& link);

double predictMicroseconds(const Problem& problem, size_t elementBytes, const Method& method, const Layout& layout,
                           const Profile& profile, const LinkCost& link);

}  // namespace hushring
