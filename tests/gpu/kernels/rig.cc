#include "gpu/kernels/rig.h"

#include <atomic>
#include <numeric>
#include <thread>

namespace hushring::testing {

Buffer randomBytes(std::mt19937_64& random, size_t count) {
  Buffer bytes(count);
  std::generate(bytes.begin(), bytes.end(), std::ref(random));
  return bytes;
}

TrafficKey randomKey(std::mt19937_64& random, Cipher cipher) {
  TrafficKey key;
  key.cipher = cipher;
  std::generate(key.material.begin(), key.material.end(), std::ref(random));
  std::generate(key.iv.begin(), key.iv.end(), std::ref(random));
  return key;
}

bool eventually(const std::function<bool()>& holds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return true;
}

std::string errorOf(const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

void Rig::drain() {
  end[0].ended = 1;
  engine.launchWorker(stream.get(), end[0]);
  synchronize();
}

Outcome Rig::run(Operation operation, const Engine::Key& key, const Chunk& chunk, unsigned ways) {
  const auto ticket = engine.start(operation, key, chunk, ways);
  if (!ticket) throw std::runtime_error("the engine is full");
  drain();
  return engine.poll(*ticket);
}

LiveWorker::LiveWorker(DeviceEngine& engine, EndWord& end) : end_(end) {
  end.ended = 0;
  engine.launchWorker(stream_.get(), end);
}

LiveWorker::~LiveWorker() {
  std::atomic_ref(end_.ended) = 1;
  EXPECT_EQ(cudaStreamSynchronize(stream_.get()), cudaSuccess);
}

uint8_t* Plaintext::write(const Buffer& bytes, size_t offset) {
  offset_ = kMargin + offset;
  count_ = bytes.size();
  Buffer image(offset_ + count_ + kMargin, kGuard);
  std::copy_n(bytes.data(), count_, &image[offset_]);
  checkCuda(cudaMemcpy(memory_.get(), image.data(), image.size(), cudaMemcpyHostToDevice), "writing plaintext");
  // A copy from pageable memory may return before it has landed.
  checkCuda(cudaStreamSynchronize(nullptr), "writing plaintext");
  return memory_.get() + offset_;
}

Buffer Plaintext::read() const {
  Buffer image(offset_ + count_ + kMargin);
  checkCuda(cudaMemcpy(image.data(), memory_.get(), image.size(), cudaMemcpyDeviceToHost), "reading plaintext");
  const uint8_t *first = &image[offset_], *last = first + count_;
  EXPECT_TRUE(same({first - offset_, first}, Buffer(offset_, kGuard))) << "before the plaintext";
  EXPECT_TRUE(same({last, last + kMargin}, Buffer(kMargin, kGuard))) << "after the plaintext";
  return {first, last};
}

Buffer sealOnHost(const TrafficKey& key, const Chunk& chunk, const Buffer& plain, CipherLibrary library) {
  const auto aead = key.aead(library);
  Buffer stagingSlots(chunk.segments() * kStagingSlotBytes, kGuard);
  for (uint32_t i = 0; i < chunk.segments(); ++i) {
    aead->seal(key.nonce(chunk.message, chunk.position(i)), {}, {&plain[i * kSegmentBytes], chunk.segmentBytes(i)},
               &stagingSlots[i * kStagingSlotBytes + kSlotTextOffset],
               &stagingSlots[i * kStagingSlotBytes + kSlotTagOffset]);
  }
  return stagingSlots;
}

Buffer readStagingSlots(const Rig& rig, const Chunk& chunk) {
  Buffer stagingSlots(chunk.segments() * kStagingSlotBytes);
  for (uint32_t i = 0; i < chunk.segments(); ++i) {
    std::copy_n(rig.stagingSlot(chunk.stagingSlots[i]), kStagingSlotBytes, &stagingSlots[i * kStagingSlotBytes]);
  }
  return stagingSlots;
}

void writeStagingSlots(const Rig& rig, const Chunk& chunk, const Buffer& stagingSlots) {
  for (uint32_t i = 0; i < chunk.segments(); ++i) {
    std::copy_n(&stagingSlots[i * kStagingSlotBytes], kStagingSlotBytes, rig.stagingSlot(chunk.stagingSlots[i]));
  }
}

void blankStagingSlots(const Rig& rig, const Chunk& chunk) {
  writeStagingSlots(rig, chunk, Buffer(chunk.segments() * kStagingSlotBytes, kGuard));
}

Chunk chunkOf(uint8_t* plain, size_t bytes, uint16_t firstStagingSlot, uint64_t message) {
  Chunk chunk{.plain = plain, .bytes = static_cast<uint32_t>(bytes), .message = message};
  std::iota(chunk.stagingSlots.begin(), chunk.stagingSlots.end(), firstStagingSlot);
  return chunk;
}

::testing::AssertionResult same(const Buffer& actual, const Buffer& expected) {
  if (actual == expected) return ::testing::AssertionSuccess();
  const auto difference = std::mismatch(actual.begin(), actual.end(), expected.begin(), expected.end());
  return ::testing::AssertionFailure() << actual.size() << " bytes differ from the expected " << expected.size()
                                       << ", first at " << difference.first - actual.begin();
}

}  // namespace hushring::testing
