// Once warm, a CollNet allreduce takes nothing from the heap.
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <thread>
#include <vector>

#include "base/nccl_abi.h"
#include "harness/native/allocations.h"

extern "C" hushring::nccl::CollNetTable<12> ncclCollNetPlugin_v12;

namespace hushring::nccl {
namespace {

using testing::takeAllocationCount;

constexpr int kMembers = 3, kInFlight = 8, kUint32 = 3, kSum = 0;
constexpr size_t kLargestCount = 64 << 10;
constexpr Result kOk = Result::kSuccess;

const auto& table = ncclCollNetPlugin_v12;

void reduceOnce(void* group, std::vector<uint32_t>& data, void* region) {
  std::ranges::fill(data, 7);
  std::array<void*, kInFlight> requests{};
  for (int i = 0; i < kInFlight; ++i) {
    uint32_t* const part = &data[i * kLargestCount];
    ASSERT_EQ(table.iallreduce(group, part, part, kLargestCount >> i, kUint32, kSum, region, region, &requests[i]),
              kOk);
  }
  for (void* request : requests) {
    for (int done = 0; !done; std::this_thread::yield()) ASSERT_EQ(table.test(request, &done, nullptr), kOk);
  }
  for (int i = 0; i < kInFlight; ++i) ASSERT_EQ(data[i * kLargestCount], 7 * kMembers);
}

void runMember(void** handles, void* listener, void*& group) {
  std::vector<uint32_t> data(kInFlight * kLargestCount);
  void* region = nullptr;
  ASSERT_EQ(table.connect(handles, kMembers, 0, listener, &group), kOk);
  ASSERT_EQ(table.regMr(group, data.data(), data.size() * sizeof data[0], kHostPointer, &region), kOk);
  takeAllocationCount();
  for (int round = 0; round < 3; ++round) reduceOnce(group, data, region);
  EXPECT_GT(takeAllocationCount(), 0) << "the plugin's allocations are not being counted";
  for (int round = 0; round < 20; ++round) reduceOnce(group, data, region);
  EXPECT_EQ(takeAllocationCount(), 0);
  EXPECT_EQ(table.deregMr(group, region), kOk);
}

TEST(CollNet, AllocatesNothingOnceWarm) {
  void* context = nullptr;
  ASSERT_EQ(table.init(&context, 1, nullptr), kOk);
  std::array<std::array<char, kHandleBytes>, kMembers> rows{};
  std::array<void*, kMembers> handles{}, listeners{}, groups{};
  for (int i = 0; i < kMembers; ++i) ASSERT_EQ(table.listen(context, 0, handles[i] = &rows[i], &listeners[i]), kOk);
  {
    std::array<std::jthread, kMembers> members;
    for (int i = 0; i < kMembers; ++i)
      members[i] = std::jthread(runMember, handles.data(), listeners[i], std::ref(groups[i]));
  }
  for (void* group : groups) EXPECT_EQ(table.closeColl(group), kOk);
  EXPECT_EQ(table.finalize(context), kOk);
}

}  // namespace
}  // namespace hushring::nccl

int main(int argc, char** argv) {
  for (const char* setting :
       {"NCCL_SOCKET_IFNAME=lo", "NCCL_NET=hushring", "NCCL_COLLNET_ENABLE=1", "HUSHRING_ENGINE=host",
        "HUSHRING_KEY_FILE=", "HUSHRING_KEY=AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=", "HUSHRING_POOL_BYTES=32M"}) {
    putenv(const_cast<char*>(setting));
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
