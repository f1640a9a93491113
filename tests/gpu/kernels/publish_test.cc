// What a kernel that polls the receive buffer sees while a chunk is being opened.
#include <atomic>

#include "gpu/kernels/rig.h"
#include "gpu/kernels/watcher.h"

namespace hushring::testing {
namespace {

TEST(Publishing, AFlagAppearsOnlyWithItsWholeLineVerified) {
  std::mt19937_64 random(4);
  Rig rig;
  Plaintext plaintext(kSegmentBytes);
  const auto seen = allocatePinned<uint8_t>(kSegmentBytes);
  const auto watching = allocatePinned<uint32_t>(1);
  const CudaStream beside = makeUrgentStream();

  // An offset of 8 takes the slow path.
  for (const auto& [cipher, offset] :
       {std::pair(Cipher::kAes128Gcm, 0), {Cipher::kAes128Gcm, 8}, {Cipher::kChaCha20Poly1305, 0}}) {
    const TrafficKey traffic = randomKey(random, cipher);
    const auto key = rig.engine.prepare(traffic);
    const Buffer plain = randomBytes(random, kSegmentBytes);
    const Chunk chunk = chunkOf(plaintext.blank(plain.size(), offset), plain.size());
    watching[0] = 0;
    checkCuda(launchWatcher(chunk.plain, kSegmentBytes / 128, 0x0101010101010101ULL * kGuard, seen.get(),
                            watching.get(), beside.get()),
              "launching the watcher");
    EXPECT_TRUE(eventually([&] { return std::atomic_ref(watching[0]) == 1; }));

    // Were a forgery stored even for a moment, the watcher would keep it.
    writeStagingSlots(rig, chunk, sealOnHost(traffic, chunk, randomBytes(random, plain.size())));
    rig.stagingSlot(0)[kSlotTagOffset] ^= 1;
    EXPECT_EQ(rig.run(Operation::kOpen, *key, chunk), Outcome::kForged);
    writeStagingSlots(rig, chunk, sealOnHost(traffic, chunk, plain));
    EXPECT_EQ(rig.run(Operation::kOpen, *key, chunk), Outcome::kDone);

    checkCuda(cudaStreamSynchronize(beside.get()), "waiting for the watcher");
    EXPECT_TRUE(same({seen.get(), seen.get() + plain.size()}, plain));
  }
}

}  // namespace
}  // namespace hushring::testing
