#include "plugin/collnet/size_classes.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

namespace hushring::plugin {
namespace {

TEST(SizeClasses, NoCallNeedsMoreScratchThanWasForeseen) {
  std::mt19937_64 draw(4);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int round = 0; round < 150; ++round) {
    std::vector<uint32_t> nodes(1 + draw() % 40);
    std::iota(nodes.begin(), nodes.end(), 0);
    const Layout layout(nodes);
    const uint32_t rank = draw() % layout.ranks();
    const auto algorithm = static_cast<Algorithm>(round % kAlgorithmNames.size());
    Planner planner(layout, rank, {.link = LinkCost{1.0 + draw() % 500, 0.1 + draw() % 50}}, SizeClasses::kSliceBytes);
    SizeClasses classes(planner, algorithm, layout, rank);

    for (int each = 0; each < 20; ++each) {
      const auto type = static_cast<DataType>(draw() % kDataTypes);
      const uint64_t edge = (each % 2 ? SizeClasses::kSliceBytes : 2048 << draw() % 14) / sizeOf(type);
      const uint64_t count = edge - draw() % (each % 3 ? 100 : edge);
      alignas(8) uint8_t place = 0;  // a planner only compares addresses
      const auto program = planner.prepare(classes.callFor(count, type, ReduceOp::kSum), {&place, &place});
      for (const Plan& plan : program->plans) {
        ASSERT_LE(plan.scratchBytes, classes.scratchBytes())
            << nameOf(algorithm) << " on " << nodes.size() << " nodes, " << count << " of " << nameOf(type);
      }
    }
  }
}

}  // namespace
}  // namespace hushring::plugin
