// Parts of a collective's whole vector, and who owns them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace hushring::scheduling {

struct Extent {
  uint64_t offset = 0, count = 0;

  uint64_t end() const { return offset + count; }
  bool holds(Extent other) const { return other.offset >= offset && other.end() <= end(); }
  // Part `index` of `parts` that differ by at most one element, the longer ones first.
  Extent part(uint64_t index, uint64_t parts) const;
};

// What one rank passes to another in a round: a message for each extent. So no extent means no message, while an empty
// extent is an empty message, which tells that its sender has begun.
using Extents = std::vector<Extent>;

// One block for each member of a team. A block is any number of extents.
class Blocks {
 public:
  // Members for whom no element is left get no extent.
  static Blocks even(Extent whole, uint32_t members);

  void add(Extent extent) { extents_.push_back(extent); }
  void endBlock() { starts_.push_back(extents_.size()); }

  // `count` blocks from `first` on, round the end, in as few extents as can be.
  Extents run(uint64_t first, uint64_t count = 1) const;

 private:
  Extents extents_;
  std::vector<uint32_t> starts_{0};
};

}  // namespace hushring::scheduling
