#include "coll/schedule/blocks.h"

#include <algorithm>

namespace hushring::scheduling {

Extent Extent::part(uint64_t index, uint64_t parts) const {
  const uint64_t least = count / parts, longer = count % parts;
  return {offset + index * least + std::min(index, longer), least + (index < longer)};
}

Blocks Blocks::even(Extent whole, uint32_t members) {
  Blocks blocks;
  for (uint32_t i = 0; i < members; ++i) {
    if (i < whole.count) blocks.add(whole.part(i, members));
    blocks.endBlock();
  }
  return blocks;
}

Extents Blocks::run(uint64_t first, uint64_t count) const {
  const uint64_t members = starts_.size() - 1;
  first %= members;
  const uint64_t beforeEnd = std::min(count, members - first);
  Extents run(extents_.begin(), extents_.begin() + starts_[count - beforeEnd]);
  run.insert(run.end(), extents_.begin() + starts_[first], extents_.begin() + starts_[first + beforeEnd]);
  if (run.empty()) return run;

  std::erase_if(run, [](Extent extent) { return extent.count == 0; });
  if (run.empty()) return {Extent()};
  if (!std::ranges::is_sorted(run, {}, &Extent::offset)) std::ranges::sort(run, {}, &Extent::offset);
  size_t last = 0;
  for (size_t i = 1; i < run.size(); ++i) {
    if (run[last].end() == run[i].offset) {
      run[last].count += run[i].count;
    } else {
      run[++last] = run[i];
    }
  }
  run.resize(last + 1);
  return run;
}

}  // namespace hushring::scheduling
