#include "tool/values.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace hushring::perf {
namespace {

// The values repeat after this many. It is prime, so a piece that moves by a power of two shows.
constexpr size_t kPeriod = 65521;
// No result exceeds 120, which even int8 and bfloat16 hold exactly. So only a few ranks add to any one element.
constexpr unsigned kAddends = 8, kLargestAddend = 15, kFactors = 3, kLargestFactor = 4;

template <class T>
constexpr DataType describe(std::string_view name, int ncclNumber, double epsilon = 0) {
  const auto store = [](double value, uint8_t* to) {
    const T converted(value);
    std::memcpy(to, &converted, sizeof converted);
  };
  const auto load = [](const uint8_t* from) {
    T value;
    std::copy_n(from, sizeof value, reinterpret_cast<uint8_t*>(&value));
    return static_cast<double>(value);
  };
  return {name, ncclNumber, sizeof(T), epsilon, store, load};
}

constexpr std::array kTypes = {describe<int8_t>("int8", 0),
                               describe<uint8_t>("uint8", 1),
                               describe<int32_t>("int32", 2),
                               describe<uint32_t>("uint32", 3),
                               describe<int64_t>("int64", 4),
                               describe<uint64_t>("uint64", 5),
                               describe<__half>("half", 6, 0x1p-10),
                               describe<float>("float", 7, 0x1p-23),
                               describe<double>("double", 8, 0x1p-52),
                               describe<__nv_bfloat16>("bfloat16", 9, 0x1p-7)};
constexpr std::array<Reduction, 5> kReductions = {{{"sum", Reduction::kSum},
                                                   {"prod", Reduction::kProduct},
                                                   {"max", Reduction::kMax},
                                                   {"min", Reduction::kMin},
                                                   {"avg", Reduction::kAverage}}};

template <class T, size_t kCount>
std::vector<T> named(const std::array<T, kCount>& all, std::string_view name, const char* flag) {
  std::vector<T> chosen;
  std::string names;
  for (const T& each : all) {
    if (name == "all" || name == each.name) chosen.push_back(each);
    names += concat(each.name, ", ");
  }
  if (chosen.empty()) throw Error(Error::kUsage, flag, " is \"", printable(name), "\", but must be ", names, "or all");
  return chosen;
}

uint64_t scramble(uint64_t a, uint64_t b) {
  uint64_t x = a * 0x9e3779b97f4a7c15 + b;
  for (int round = 0; round < 2; ++round) x = (x ^ x >> 31) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

double input(const Values& values, size_t index, unsigned rank) {
  const uint64_t element = scramble(values.salt, index), own = scramble(element, rank);
  const uint64_t place = (element % values.ranks + rank) % values.ranks;
  switch (values.reduction.kind) {
    case Reduction::kSum:
    case Reduction::kAverage:
      return place < kAddends ? 1 + own % kLargestAddend : 0;
    case Reduction::kProduct:
      return place < kFactors ? 2 + own % (kLargestFactor - 1) : 1;
    default:
      return 1 + own % (kAddends * kLargestAddend);
  }
}

double reduced(const Values& values, size_t index) {
  const Reduction::Kind kind = values.reduction.kind;
  double result = input(values, index, 0);
  for (unsigned rank = 1; rank < values.ranks; ++rank) {
    const double next = input(values, index, rank);
    result = kind == Reduction::kProduct ? result * next
             : kind == Reduction::kMax   ? std::max(result, next)
             : kind == Reduction::kMin   ? std::min(result, next)
                                         : result + next;
  }
  if (kind != Reduction::kAverage) return result;
  return values.type.epsilon > 0 ? result / values.ranks : std::floor(result / values.ranks);
}

template <class Expected>
uint64_t countWrong(const DataType& type, ConstBytes buffer, double tolerance, Expected expectedAt) {
  const size_t count = buffer.size() / type.bytes;
  std::vector<double> expected(std::min(count, kPeriod));
  for (size_t i = 0; i < expected.size(); ++i) expected[i] = expectedAt(i);
  uint64_t wrong = 0;
  for (size_t i = 0; i < count; ++i) {
    const double wanted = expected[i % kPeriod];
    wrong += !(std::abs(type.load(&buffer[i * type.bytes]) - wanted) <= tolerance * wanted);  // NaN is wrong
  }
  return wrong;
}

}  // namespace

std::vector<DataType> dataTypes(std::string_view name) { return named(kTypes, name, "-d"); }
std::vector<Reduction> reductions(std::string_view name) { return named(kReductions, name, "-o"); }

void Values::fill(Bytes buffer, unsigned rank) const {
  const size_t period = std::min(buffer.size(), kPeriod * type.bytes);
  for (size_t i = 0; i < period / type.bytes; ++i) type.store(input(*this, i, rank), &buffer[i * type.bytes]);
  for (size_t at = period; at < buffer.size(); at += period) {
    std::memcpy(&buffer[at], buffer.data(), std::min(period, buffer.size() - at));
  }
}

uint64_t Values::wrongInCopy(ConstBytes buffer, unsigned fromRank) const {
  return countWrong(type, buffer, 0, [&](size_t i) { return input(*this, i, fromRank); });
}

uint64_t Values::wrongInReduction(ConstBytes buffer, size_t first) const {
  // An average of floats may scale each addend by a rounded 1 / ranks, and round each partial sum.
  const double roundings = reduction.kind == Reduction::kAverage ? std::min(ranks, kAddends) + 1 : 0;
  return countWrong(type, buffer, roundings * type.epsilon / 2,
                    [&](size_t i) { return reduced(*this, (first + i) % kPeriod); });
}

}  // namespace hushring::perf
