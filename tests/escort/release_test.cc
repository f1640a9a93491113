#include <dlfcn.h>
#include <gmock/gmock.h>

#include "base/error.h"
#include "plugin/device_conditions.h"

namespace hushring::plugin {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Found = std::optional<NcclRelease>;

// The library stays loaded, where it must not be taken for a later caller.
Found releaseWhenCalledBy(const char* path) {
  using Call = const char* (*)(void (*)(void*), void*, bool);
  const auto call = reinterpret_cast<Call>(dlsym(dlopen(path, RTLD_NOW | RTLD_LOCAL), "callPlugin"));
  Found found;
  call([](void* result) { *static_cast<Found*>(result) = callingNcclRelease(); }, &found, false);
  return found;
}

TEST(NcclRelease, IsTheCallersAmongSeveralLoadedLocally) {
  EXPECT_EQ(releaseWhenCalledBy(FAKE_NCCL_SHARED), (NcclRelease{2, 29, 7}));
  EXPECT_EQ(releaseWhenCalledBy(FAKE_NCCL_HIDDEN), (NcclRelease{2, 31, 12}));
  EXPECT_EQ(callingNcclRelease(), std::nullopt);
}

TEST(NcclRelease, OnlyTestedOnesAreTrusted) {
  for (const int minor : {kOldestTestedMinor, kNewestTestedMinor}) requireTestedRelease(NcclRelease{2, minor, 99});
  for (const Found& release : {Found(), Found({2, kOldestTestedMinor - 1, 9}), Found({2, kNewestTestedMinor + 1, 0}),
                               Found({3, kNewestTestedMinor, 0})}) {
    EXPECT_THAT([&] { requireTestedRelease(release); }, ThrowsMessage<Error>(HasSubstr("HUSHRING_ENGINE=device")));
  }
}

TEST(NcclRelease, AnOldAbiHasNoLaunchHook) {
  EXPECT_THAT([] { requireSuitableNccl(10); }, ThrowsMessage<Error>(HasSubstr("NCCL 2.28 or later")));
}

}  // namespace
}  // namespace hushring::plugin
