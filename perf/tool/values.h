// Inputs whose reduction is exact in every type and in any order, and the count of results that differ.
#pragma once

#include <vector>

#include "base/bytes.h"

namespace hushring::perf {

struct DataType {
  std::string_view name;
  int ncclNumber;
  size_t bytes;
  double epsilon;  // 0 for an integer
  void (*store)(double value, uint8_t* to);
  double (*load)(const uint8_t* from);
};

struct Reduction {
  enum Kind { kSum, kProduct, kMax, kMin, kAverage };  // NCCL's numbers

  std::string_view name;
  Kind kind;
};

// The one of that name, or every one for "all". They throw for any other.
std::vector<DataType> dataTypes(std::string_view name);
std::vector<Reduction> reductions(std::string_view name);

// Bytes that are no valid result in any type.
inline constexpr uint8_t kPoison = 0xff;

// Another `salt` gives other values, so that what an earlier run left behind does not pass.
struct Values {
  DataType type;
  Reduction reduction;
  unsigned ranks;
  uint64_t salt;

  void fill(Bytes buffer, unsigned rank) const;
  uint64_t wrongInCopy(ConstBytes buffer, unsigned fromRank) const;
  // The buffer begins at element `first` of the result.
  uint64_t wrongInReduction(ConstBytes buffer, size_t first = 0) const;
};

}  // namespace hushring::perf
