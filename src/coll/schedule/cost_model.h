// What a method costs one problem, in microseconds, without building a schedule. docs/reference/algorithms.md has the
// model. It uses only +, -, * and /, which round alike on every machine.
#pragma once

#include "base/profile.h"
#include "coll/schedule/factors.h"
#include "coll/schedule/schedule.h"

namespace hushring::scheduling {

class CostModel {
 public:
  CostModel(const Problem& problem, size_t elementBytes, const Layout& layout, const Profile& profile,
            const LinkCost& link);

  double predict(const Method& method) const;
  // What one step of the shift between nodes adds to the long form, or to a collective other than allreduce.
  double shiftStep(Stride stride, uint32_t leaders) const;

  // An allreduce of nothing counts as a broadcast of nothing, and so does a barrier.
  Collective collective() const { return collective_; }
  double bytes() const { return bytes_; }

 private:
  // The busiest rank's part in a round.
  struct Round {
    double messages;
    double bytes;  // each way, in all
    double reduced = 0;
    uint32_t sharers = 0;  // ranks that share the node's link, or 0 for a round within the node
  };

  double time(const Round& round) const;
  // The sum over the reduce-scatter and the all-gather, as far as the collective has them.
  double bothHalves(Round round) const;
  double blocksBytes(uint32_t blocks, uint32_t leaders) const;

  double withinNode(uint32_t leaders) const;
  double ringOfNodes(uint32_t leaders) const;
  double flatRing() const;
  double butterfly(bool halving, uint32_t members, uint32_t nearby, double bytes, uint32_t sharers) const;
  double shortShift(const Digit& digit, bool rows, uint32_t leaders) const;
  double betweenNodes(const Method& method) const;

  const Layout& layout_;
  const Profile& profile_;
  LinkCost link_;
  Collective collective_;
  bool ordered_;
  uint64_t count_ = 0;
  double bytes_, largestBlockBytes_;
};

}  // namespace hushring::scheduling
