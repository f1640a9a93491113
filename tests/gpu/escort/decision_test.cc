// The parts of the choice of engine that a job on the pinned NCCL cannot show. Runs with no GPU visible.
#include <dlfcn.h>
#include <gmock/gmock.h>

#include "base/error.h"
#include "nccl/device_conditions.h"
#include "nccl/device_mode.h"

namespace hushring::nccl {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Found = std::optional<NcclRelease>;

// The library stays loaded, where it must not be taken for a later caller.
void callFrom(const char* path, std::function<void()> plugin) {
  using Call = const char* (*)(void (*)(void*), void*, bool);
  const auto call = reinterpret_cast<Call>(dlsym(dlopen(path, RTLD_NOW | RTLD_LOCAL), "callPlugin"));
  call([](void* function) { (*static_cast<std::function<void()>*>(function))(); }, &plugin, false);
}

Found releaseWhenCalledBy(const char* path) {
  Found found;
  callFrom(path, [&] { found = callingNcclRelease(); });
  return found;
}

TEST(NcclRelease, IsTheCallersAmongSeveralLoadedLocally) {
  EXPECT_EQ(releaseWhenCalledBy(FAKE_NCCL_SHARED), (NcclRelease{2, 29, 7}));
  EXPECT_EQ(releaseWhenCalledBy(FAKE_NCCL_HIDDEN), (NcclRelease{2, 31, 12}));
  EXPECT_EQ(callingNcclRelease(), std::nullopt);
}

TEST(NcclRelease, OnlyATestedOneIsTrustedToMarkItsPolledReceives) {
  EXPECT_TRUE(marksPolledReceives(NcclRelease{2, kNewestTestedMinor, 99}));
  for (const Found& release : {Found(), Found({2, kNewestTestedMinor + 1, 0}), Found({3, 0, 0})}) {
    EXPECT_FALSE(marksPolledReceives(release));
  }
}

TEST(NcclRelease, OnGrace228NeedsAFixedNumberOfChannels) {
  unsetenv("NCCL_NCHANNELS_PER_NET_PEER");
  const auto onGrace = [] { requireSameChannelsOnBothEngines(NcclRelease{2, 28, 9}, true); };
  EXPECT_THAT(onGrace, ThrowsMessage<Error>(HasSubstr("NCCL_NCHANNELS_PER_NET_PEER")));
  EXPECT_NO_THROW(requireSameChannelsOnBothEngines(NcclRelease{2, 28, 9}, false));
  EXPECT_NO_THROW(requireSameChannelsOnBothEngines(NcclRelease{2, 29, 2}, true));
  setenv("NCCL_NCHANNELS_PER_NET_PEER", "2", 1);
  EXPECT_NO_THROW(onGrace());
}

void expectHost(const EngineDecision& decision, const char* reason) {
  EXPECT_FALSE(decision.device);
  EXPECT_THAT(decision.reason, HasSubstr(reason));
}

TEST(Decision, AnOldAbiHasNoLaunchHook) { expectHost(decideEngine({}, 10), "NCCL 2.28 or later"); }

TEST(Decision, AnUnknownOrNewReleaseIsNoObstacle) {
  for (const Found& release : {Found(), Found({2, 99, 0})}) expectHost(decideEngine({}, 12, release), "no usable GPU");
}

TEST(Decision, NoGpuMeansHost) {
  callFrom(FAKE_NCCL_SHARED, [] { expectHost(decideEngine({}, 12), "no usable GPU"); });
  EXPECT_EQ(getenv("NCCL_NET_GDR_LEVEL"), nullptr);
}

TEST(Decision, DeviceMakesAMissingGpuAnError) {
  EXPECT_THAT([] { decideEngine({.engine = EngineChoice::kDevice}, 12); },
              ThrowsMessage<Error>(HasSubstr("HUSHRING_ENGINE=device cannot be met: no usable GPU")));
}

// Also run under softgpu's trace, which must stay empty.
TEST(Decision, HostAsksNothing) {
  callFrom(FAKE_NCCL_SHARED,
           [] { expectHost(decideEngine({.engine = EngineChoice::kHost}, 12), "HUSHRING_ENGINE=host"); });
}

}  // namespace
}  // namespace hushring::nccl
