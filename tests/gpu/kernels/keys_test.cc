// Key slots: their limit, their reuse, and that a key's end leaves no copy.
#include <fstream>

#include "gpu/kernels/rig.h"
#include "kernels/key_table.h"

namespace hushring::testing {
namespace {

constexpr size_t kSlotsOfEightStagingSlots = 20;

// The parts under the engine, so that a test can look into both copies of a key.
class KeySlots : public ::testing::Test {
 protected:
  KeySlots() {
    mailbox_.describe(memory_);
    keys_.describe(memory_);
    checkCuda(loadWorkerKernel(), "loading the worker");
    checkCuda(cudaMemset(claims_.get(), 0, sizeof(Claims)), "clearing the claims");
  }

  void drain() {
    checkCuda(launchWorkerKernel(memory_, {}, 1, nullptr), "launching the worker");
    checkCuda(cudaDeviceSynchronize(), "running the worker");
  }
  Buffer seal(uint16_t slot, bool cached) {
    const Job job{
        .plain = &staging_[kStagingSlotBytes], .bytes = 64, .key = slot, .kind = Job::kSeal, .keyIsCached = cached};
    mailbox_.post({&job, 1});
    drain();
    return {&staging_[kSlotTagOffset], &staging_[kSlotTextOffset + job.bytes]};
  }
  Buffer onHost(uint16_t slot) const {
    const auto* bytes = reinterpret_cast<const uint8_t*>(&memory_.keyMaterial[slot]);
    return {bytes, bytes + sizeof(KeyMaterial)};
  }
  Buffer onDevice(uint16_t slot) const {
    Buffer bytes(sizeof(CachedKey));
    checkCuda(cudaMemcpy(bytes.data(), memory_.keys + slot, bytes.size(), cudaMemcpyDeviceToHost), "reading a key");
    return bytes;
  }

  std::mt19937_64 random_{1};
  const TrafficKey key_ = randomKey(random_, Cipher::kAes256Gcm);
  Mailbox mailbox_{16};
  KeyTable keys_{2, mailbox_};
  const PinnedMemory<uint8_t> staging_ = allocatePinned<uint8_t>(2 * kStagingSlotBytes);
  const DeviceMemory<Claims> claims_ = allocateOnDevice<Claims>(1);
  WorkerMemory memory_{.staging = staging_.get(), .claims = claims_.get()};
};

TEST_F(KeySlots, AreLeftOutOfCoreDumps) {
  const auto address = reinterpret_cast<uintptr_t>(memory_.keyMaterial);
  std::ifstream mappings("/proc/self/smaps");
  bool within = false;
  for (std::string line; std::getline(mappings, line);) {
    if (within && line.starts_with("VmFlags:")) {
      EXPECT_NE(line.find(" dd"), std::string::npos) << line;
      return;
    }
    char* end = nullptr;
    const uintptr_t first = std::strtoull(line.c_str(), &end, 16);
    if (*end == '-') within = first <= address && address < std::strtoull(end + 1, nullptr, 16);
  }
  FAIL() << "no mapping holds the keys";
}

TEST_F(KeySlots, ReleaseWipesBothCopiesOfThatKeyAlone) {
  const uint16_t slot = keys_.take(key_).value_or(0), other = keys_.take(key_).value_or(0);
  seal(slot, false);
  seal(other, false);
  const Buffer material = onHost(slot), cache = onDevice(slot);
  ASSERT_TRUE(std::equal(key_.material.begin(), key_.material.end(), material.begin()));
  ASSERT_TRUE(std::equal(key_.material.begin(), key_.material.begin() + 16, cache.begin()));

  keys_.release(slot);
  EXPECT_TRUE(same(onHost(slot), Buffer(sizeof(KeyMaterial))));
  drain();
  EXPECT_TRUE(same(onDevice(slot), Buffer(sizeof(CachedKey))));
  EXPECT_TRUE(same(onHost(other), material));
  EXPECT_TRUE(same(onDevice(other), cache));
}

TEST_F(KeySlots, ACachedKeyIsNotReadFromTheHostAgain) {
  const uint16_t slot = keys_.take(key_).value_or(0);
  const Buffer sealed = seal(slot, false);
  const_cast<KeyMaterial&>(memory_.keyMaterial[slot]).key[0] ^= 1;
  EXPECT_EQ(seal(slot, true), sealed);
  EXPECT_NE(seal(slot, false), sealed);
}

TEST_F(KeySlots, AKeyThatAStuckJobMayReadStays) {
  const uint16_t slot = keys_.take(key_).value_or(0);
  const Buffer material = onHost(slot);
  keys_.keepForever(slot);
  keys_.release(slot);
  EXPECT_TRUE(same(onHost(slot), material));
  EXPECT_EQ(mailbox_.posted(), 0);
}

TEST(Keys, OneTooManyIsRefused) {
  Rig rig(8);
  std::vector<std::unique_ptr<Engine::Key>> keys(kSlotsOfEightStagingSlots);
  for (auto& key : keys) key = rig.engine.prepare(TrafficKey{});
  EXPECT_EQ(errorOf([&] { rig.engine.prepare(TrafficKey{}); }),
            "GPU 0 has room for 20 keys; raise HUSHRING_POOL_BYTES");
  keys.pop_back();
  EXPECT_NO_THROW(rig.engine.prepare(TrafficKey{}));
  EXPECT_EQ(rig.engine.activity().posted, 0) << "an unused key needs no wipe job";
}

TEST(Keys, ASlotIsReusedOnlyAfterItsWipeAndForgetsItsOldKey) {
  std::mt19937_64 random(2);
  Rig rig(8);
  Plaintext plaintext(100);
  const Buffer plain = randomBytes(random, 100);
  const Chunk chunk = chunkOf(plaintext.write(plain), plain.size());
  for (const Cipher cipher : {Cipher::kAes256Gcm, Cipher::kChaCha20Poly1305, Cipher::kAes128Gcm, Cipher::kAes256Gcm}) {
    std::vector<std::unique_ptr<Engine::Key>> keys;
    for (size_t i = 0; i < kSlotsOfEightStagingSlots; ++i) {
      const TrafficKey key = randomKey(random, cipher);
      keys.push_back(rig.engine.prepare(key));
      blankStagingSlots(rig, chunk);
      ASSERT_EQ(rig.run(Operation::kSeal, *keys.back(), chunk), Outcome::kDone);
      ASSERT_TRUE(same(readStagingSlots(rig, chunk), sealOnHost(key, chunk, plain)));
    }
    keys.clear();
    EXPECT_FALSE(rig.engine.start(Operation::kSeal, *rig.engine.prepare(TrafficKey{}), chunk, 1));
    rig.drain();
  }
}

}  // namespace
}  // namespace hushring::testing
