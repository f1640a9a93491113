// Runs all ranks' schedules on symbols, and proves what schedule.h promises.
#pragma once

#include <string>

#include "coll/schedule/schedule.h"

namespace hushring::testing {

std::vector<Schedule> schedulesOf(const Problem& problem, const Method& method, const Layout& layout);

// The first broken promise, in place or not, or an empty string.
std::string faultIn(const Problem& problem, const std::vector<Schedule>& schedules);

enum class Shape { kEven, kUneven, kShuffled };

// Uneven nodes have from `least` to least + 2 ranks. Shuffled ones are uneven, with ranks placed at random.
Layout makeLayout(uint32_t nodes, uint32_t least, Shape shape = Shape::kEven, uint32_t seed = 0);

std::string describe(const Problem& problem, const Method& method, const Layout& layout);

}  // namespace hushring::testing
