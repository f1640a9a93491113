// Collectives and messages with known contents, checked against arithmetic that shares nothing with the library's.
#pragma once

#include <hushring/hushring.hpp>
#include <random>
#include <string>
#include <vector>

namespace hushring::test {

using Data = std::vector<uint8_t>;

inline constexpr const char* kAlgorithms[] = {"auto", "rd",    "rs",    "ring",    "sl-rd", "sl-rs",
                                              "sl-a", "ml-rd", "ml-rs", "ml-ring", "bruck"};
// The executor moves a step in pieces of this size, and a long allreduce in slices.
inline constexpr uint64_t kPieceBytes = 256 << 10, kSliceBytes = 64 << 20;

struct Memory {
  std::shared_ptr<uint8_t> (*allocate)(size_t bytes);
  void (*copy)(void* to, const void* from, size_t bytes);
};
extern const Memory kHostMemory;

class Buffer {
 public:
  explicit Buffer(const Data& contents, const Memory& memory = kHostMemory);

  uint8_t* data() const { return data_.get(); }
  size_t size() const { return size_; }
  void write(const Data& contents, size_t offset = 0);
  Data read() const;

 private:
  const Memory* memory_;
  size_t size_;
  std::shared_ptr<uint8_t> data_;
};

Data pattern(size_t bytes, uint64_t seed);

enum class Kind { kAllreduce, kReduceScatter, kAllgather, kBroadcast };

struct Case {
  Kind kind = Kind::kAllreduce;
  uint64_t count = 0;
  std::vector<uint64_t> counts;  // chooses the v form
  hushring_type type = HUSHRING_INT32;
  hushring_op op = HUSHRING_SUM;
  int root = 0;
  uint64_t seed = 0;
  // These may differ between ranks.
  bool inPlace = false, blocking = true;
  const Memory* memory = &kHostMemory;
};

bool isFloat(hushring_type type);
// Ranks that draw from equal generators get cases that agree, though each works in place and blocks as it likes.
Case randomCase(std::mt19937_64& random, const Comm& comm, uint64_t largestCount);

// One rank's input and result in an allreduce. Floats are chosen so that no order of operations rounds.
Data inputOf(const Case& what, int rank);
Data reductionOf(const Case& what, int ranks);

// Returns what went wrong, or nothing: the result, the input and the bytes after both are all checked.
std::string run(Comm& comm, const Case& what);

// Averages each float type's largest and least values, by allreduce and by reduce-scatter. Returns as run does.
std::string averageExtremes(Comm& comm, const Memory& memory);

}  // namespace hushring::test
