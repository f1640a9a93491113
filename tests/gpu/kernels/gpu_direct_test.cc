// Staging in the GPU's own memory, as far as it can be seen with no NIC.
#include "kernels/gpu_direct.h"

#include "gpu/kernels/rig.h"

namespace hushring::testing {
namespace {

Buffer download(ConstBytes onDevice) {
  Buffer bytes(onDevice.size());
  checkCuda(cudaMemcpy(bytes.data(), onDevice.data(), bytes.size(), cudaMemcpyDeviceToHost), "reading staging");
  return bytes;
}

TEST(GpuDirect, HoldsTheHostsCiphertextAndNothingElseAfterSealingAndOpening) {
  const GpuDirect gpu(0, [](const std::string&) { return 8; });
  if (gpu.memory().empty()) GTEST_SKIP() << "this GPU has no GPUDirect RDMA";
  DeviceEngine engine(0, 4 * kStagingSlotBytes, 2, gpu.memory());
  const auto end = allocatePinned<EndWord>(1);
  std::mt19937_64 random(1);
  const TrafficKey traffic = randomKey(random, Cipher::kAes128Gcm);
  const auto key = engine.prepare(traffic);
  const Buffer plain = randomBytes(random, kSegmentBytes + 77);
  Plaintext source(plain.size()), target(plain.size());
  Chunk sealing = chunkOf(source.write(plain), plain.size(), 6);  // beyond the pinned slots
  sealing.stagedOnDevice = true;
  Chunk opening = sealing;
  opening.plain = target.blank(plain.size());
  {
    const LiveWorker worker(engine, end[0]);
    for (const auto& [operation, chunk] : {std::pair(Operation::kSeal, sealing), {Operation::kOpen, opening}}) {
      const Engine::Ticket ticket = engine.start(operation, *key, chunk, 2).value_or(0);
      Outcome outcome = Outcome::kPending;
      eventually([&] { return (outcome = engine.poll(ticket)) != Outcome::kPending; });
      ASSERT_EQ(outcome, Outcome::kDone);
    }
  }
  EXPECT_TRUE(same(target.read(), plain));

  const Buffer sealed = sealOnHost(traffic, sealing, plain);
  Buffer expected(gpu.memory().size());
  for (uint32_t i = 0; i < sealing.segments(); ++i) {
    const size_t offset = i * kStagingSlotBytes + kSlotTagOffset;
    std::copy_n(&sealed[offset], kTagBytes + sealing.segmentBytes(i), &expected[6 * kStagingSlotBytes + offset]);
  }
  EXPECT_TRUE(same(download(gpu.memory()), expected));

  sealing.stagingSlots[1] = gpu.memory().size() / kStagingSlotBytes;
  EXPECT_THROW(engine.start(Operation::kSeal, *key, sealing, 1), Error);
}

}  // namespace
}  // namespace hushring::testing
