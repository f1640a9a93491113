#include "tool/values.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace hushring::perf {
namespace {

// Rounds to the type after every rank, in a shuffled order, as any algorithm might.
std::vector<uint8_t> reduce(const Values& values, size_t count, std::mt19937& random) {
  const DataType& type = values.type;
  const Reduction::Kind kind = values.reduction.kind;
  std::vector<unsigned> order(values.ranks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  std::vector<uint8_t> total(count * type.bytes), input(total.size());
  values.fill(total, order[0]);
  for (const unsigned rank : std::span(order).subspan(1)) {
    values.fill(input, rank);
    for (size_t at = 0; at < total.size(); at += type.bytes) {
      const double a = type.load(&total[at]), b = type.load(&input[at]);
      type.store(std::array{a + b, a * b, std::max(a, b), std::min(a, b), a + b}[kind], &total[at]);
    }
  }
  for (size_t at = 0; kind == Reduction::kAverage && at < total.size(); at += type.bytes) {
    type.store(type.load(&total[at]) / values.ranks, &total[at]);
  }
  return total;
}

TEST(Values, ARightReductionPassesAndEachSpoiltElementCounts) {
  std::mt19937 random(1);
  constexpr size_t kCount = 200;
  for (const DataType& type : dataTypes("all")) {
    for (const Reduction& reduction : reductions("all")) {
      for (const unsigned ranks : {1, 2, 3, 8, 100}) {
        SCOPED_TRACE(testing::Message() << type.name << ' ' << reduction.name << ' ' << ranks);
        const Values values{type, reduction, ranks, random()};
        std::vector<uint8_t> result = reduce(values, kCount, random);
        EXPECT_EQ(values.wrongInReduction(result), 0U);
        uint8_t* const element = &result[random() % kCount * type.bytes];
        type.store(type.load(element) + 1, element);
        EXPECT_EQ(values.wrongInReduction(result), 1U);
        std::ranges::fill(result, kPoison);
        EXPECT_EQ(values.wrongInReduction(result), kCount);
      }
    }
  }
}

TEST(Values, StaleMovedAndForeignCopiesAreWrong) {
  Values values{dataTypes("uint8")[0], reductions("max")[0], 2, 1};
  std::vector<uint8_t> buffer(1 << 18);
  values.fill(buffer, 1);
  EXPECT_EQ(values.wrongInCopy(buffer, 1), 0U);
  EXPECT_GT(values.wrongInCopy(buffer, 0), buffer.size() * 0.98);
  EXPECT_GT(values.wrongInCopy(ConstBytes(buffer).subspan(1 << 16), 1), buffer.size() * 0.73);
  ++values.salt;
  EXPECT_GT(values.wrongInCopy(buffer, 1), buffer.size() * 0.98);
}

}  // namespace
}  // namespace hushring::perf
