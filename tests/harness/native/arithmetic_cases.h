// Operations and operands for the tests of Arithmetic, on the host and in the kernel.
#pragma once

#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "engine/reduce.h"

namespace hushring::testing {

inline int fractionBits(DataType type) {
  return type == DataType::kFloat64 ? 52 : type == DataType::kFloat32 ? 23 : type == DataType::kFloat16 ? 10 : 7;
}

// Every operation that the type has, without buffers.
inline std::vector<Arithmetic> operationsOn(DataType type) {
  std::vector<Arithmetic> all;
  for (unsigned op = 0; op < kReduceOps; ++op) {
    if (isFloat(type) && static_cast<ReduceOp>(op) >= ReduceOp::kAnd) break;
    all.push_back({Arithmetic::Kind::kCombine, type, static_cast<ReduceOp>(op)});
  }
  if (isFloat(type)) {
    for (const ReduceOp op : {ReduceOp::kMaxNumber, ReduceOp::kMinNumber})
      all.push_back({Arithmetic::Kind::kCombine, type, op});
  }
  for (const uint32_t divisor : {1U, 2U, 3U, 7U, 167U, 8191U, 0x1000001U, 0x80000000U, 0xffffffffU}) {
    all.push_back({Arithmetic::Kind::kDivide, type, ReduceOp::kAvg, divisor});
  }
  return all;
}

inline std::string describe(const Arithmetic& a) {
  const std::string what = a.kind == Arithmetic::Kind::kCopy      ? "copy"
                           : a.kind == Arithmetic::Kind::kCombine ? nameOf(a.op)
                                                                  : "division by " + std::to_string(a.divisor);
  return what + " of " + std::to_string(a.bytes) + " bytes of " + nameOf(a.type);
}

// Two buffers of elements: every pair of special values, and then random pairs.
struct OperandPairs {
  OperandPairs(DataType type, size_t randomPairs, uint64_t seed) : size(sizeOf(type)) {
    const std::vector<uint64_t> special = specialValues(type);
    for (const uint64_t a : special) {
      for (const uint64_t b : special) add(a, b);
    }
    std::mt19937_64 random(seed);
    for (size_t i = 0; i < randomPairs; ++i) {
      // Random floats seldom overlap, so half of the pairs share their high bits, but for the sign.
      const uint64_t a = random(), nearby = a ^ random() >> (64 - 8 * size + 1 + random() % (8 * size - 1));
      add(a, i % 2 ? random() : nearby ^ (random() % 2) << (8 * size - 1));
    }
  }

  void add(uint64_t a, uint64_t b) {
    for (size_t i = 0; i < size; ++i) left.push_back(a >> 8 * i), right.push_back(b >> 8 * i);
  }

  static std::vector<uint64_t> specialValues(DataType type) {
    const uint64_t sign = uint64_t{1} << (8 * sizeOf(type) - 1);
    if (!isFloat(type)) return {0, 1, 2, 3, 167, sign / 2, sign - 1, sign, sign + 1, -7ULL, -2ULL, -1ULL};
    const uint64_t normal = uint64_t{1} << fractionBits(type), infinity = sign - normal;
    const uint64_t one = infinity / 2 / normal * normal, tie = one - (fractionBits(type) + 1) * normal;
    std::vector<uint64_t> values = {0, 1, 3, normal - 1, normal};                      // zero and its neighbours
    values.insert(values.end(), {tie, tie + 1, one, one + 1});                         // sums that tie, or nearly
    values.insert(values.end(), {one - normal, one - 1, one + normal / 2});            // and products
    values.insert(values.end(), {infinity - 1, infinity});                             // overflow
    values.insert(values.end(), {infinity + 1, infinity + normal / 2 + 5, sign - 1});  // NaNs, the first signalling
    for (size_t i = values.size(); i-- > 0;) values.push_back(values[i] | sign);
    return values;
  }

  size_t size;
  std::vector<uint8_t> left, right;
};

}  // namespace hushring::testing
