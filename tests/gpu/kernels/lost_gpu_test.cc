// A worker that dies in the middle of a job. That ends the process's CUDA context, so nothing can run after this test.
#include "gpu/kernels/rig.h"

namespace hushring::testing {
namespace {

TEST(LostGpu, CancelGivesUpOnAStartedJobAndFailsTheEngine) {
  Rig rig(4, 1);
  const auto key = rig.engine.prepare(TrafficKey{});
  const auto started = rig.engine.start(Operation::kSeal, *key, chunkOf(nullptr, 64), 1);
  EXPECT_THROW(rig.drain(), Error);
  const auto waiting = rig.engine.start(Operation::kSeal, *key, chunkOf(nullptr, 64, 1), 1);
  if (!started || !waiting) FAIL() << "the engine is full";

  EXPECT_EQ(rig.engine.poll(*started), Outcome::kPending);
  EXPECT_EQ(rig.engine.activity().claimed, 1);
  EXPECT_EQ(rig.engine.activity().finished, 0);
  EXPECT_FALSE(rig.engine.cancel(*started));
  EXPECT_EQ(errorOf([&] { (void)rig.engine.poll(*waiting); }), "GPU 0 did not finish a job that it had started");
  EXPECT_TRUE(rig.engine.cancel(*waiting));
}

}  // namespace
}  // namespace hushring::testing
