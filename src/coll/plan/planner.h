// Checks a collective's arguments, chooses its method, and keeps the plans of recent shapes.
#pragma once

#include <mutex>
#include <unordered_map>

#include "coll/group/group.h"
#include "coll/plan/block_plan.h"

namespace hushring {

// A long allreduce runs as equal slices and a rest, which bounds its scratch.
struct Program {
  Call call;
  uint64_t hash = 0;
  bool inPlace = false;
  uint64_t slices = 0, sliceBytes = 0;
  std::vector<Plan> plans;              // one for a full slice, if there is any, then one for the rest
  std::vector<hear::BlockPlan> blocks;  // replaces `plans` in a masked allreduce, whose slices are called blocks
};

// Safe from any thread.
class Planner {
 public:
  // Every rank passes the same profile, with a link in it, and the same sizes.
  Planner(const Layout& layout, uint32_t rank, Profile profile, uint64_t sliceBytes, uint64_t maskedBlockBytes = 0);

  // Throws for arguments that make no sense.
  std::shared_ptr<const Program> prepare(const Call& call, const CallBuffers& buffers);
  // What an allreduce of one slice at most would use.
  Method methodFor(const Call& call) const;

 private:
  void check(const Call& call) const;
  void planSealed(Program& program) const;
  void planMasked(Program& program, const hear::Format& format) const;
  bool worksInPlace(const Call& call, const CallBuffers& buffers) const;

  const Layout& layout_;
  const uint32_t rank_;
  const Profile profile_;
  const uint64_t sliceBytes_, maskedBlockBytes_;
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<const Program>> recent_;
};

}  // namespace hushring
