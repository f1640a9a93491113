// What the kernel tests share: an engine with a stream, and chunks that check themselves against the host's ciphers.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <random>
#include <vector>

#include "kernels/device_engine.h"

namespace hushring::testing {

using Buffer = std::vector<uint8_t>;
using Operation = Engine::Operation;
using Outcome = Engine::Outcome;

// What memory holds where nothing may be written.
inline constexpr uint8_t kGuard = 0xee;

Buffer randomBytes(std::mt19937_64& random, size_t count);
TrafficKey randomKey(std::mt19937_64& random, Cipher cipher);
// Waits for a minute at most.
bool eventually(const std::function<bool()>& holds);
// The message of the Error that `body` throws.
std::string errorOf(const std::function<void()>& body);

struct Rig {
  explicit Rig(size_t stagingSlots = 32, unsigned blocks = 2) : engine(0, stagingSlots * kStagingSlotBytes, blocks) {}

  uint8_t* stagingSlot(size_t index) const { return &engine.staging()[index * kStagingSlotBytes]; }
  void synchronize() const { checkCuda(cudaStreamSynchronize(stream.get()), "waiting for the worker"); }
  // Runs every job that has been posted.
  void drain();
  // Starts a chunk, drains and polls.
  Outcome run(Operation operation, const Engine::Key& key, const Chunk& chunk, unsigned ways = 1);

  DeviceEngine engine;
  const CudaStream stream = makeUrgentStream();
  const PinnedMemory<EndWord> end = allocatePinned<EndWord>(1);
};

// A worker that stays until this goes.
class LiveWorker {
 public:
  explicit LiveWorker(DeviceEngine& engine, EndWord& end);
  ~LiveWorker();

 private:
  const CudaStream stream_ = makeUrgentStream();
  EndWord& end_;
};

// Device memory for plaintext, with guard bytes on both sides.
class Plaintext {
 public:
  explicit Plaintext(size_t capacity) : memory_(allocateOnDevice<uint8_t>(capacity + 3 * kMargin)) {}

  // Places `bytes` at `offset`, below 256, from a 256-byte boundary, and returns their address.
  uint8_t* write(const Buffer& bytes, size_t offset = 0);
  uint8_t* blank(size_t count, size_t offset = 0) { return write(Buffer(count, kGuard), offset); }
  // What is there now. Fails the test if a guard byte has changed.
  Buffer read() const;

 private:
  static constexpr size_t kMargin = 256;

  DeviceMemory<uint8_t> memory_;
  size_t offset_ = 0, count_ = 0;
};

// A chunk's staging slots, one after the other, as the host seals them. The bytes around tag and text are guards.
Buffer sealOnHost(const TrafficKey& key, const Chunk& chunk, const Buffer& plain,
                  CipherLibrary library = fastestCipherLibrary());
Buffer readStagingSlots(const Rig& rig, const Chunk& chunk);
void writeStagingSlots(const Rig& rig, const Chunk& chunk, const Buffer& stagingSlots);
void blankStagingSlots(const Rig& rig, const Chunk& chunk);

// In consecutive staging slots.
Chunk chunkOf(uint8_t* plain, size_t bytes, uint16_t firstStagingSlot = 0, uint64_t message = 0);

// Names the first difference instead of printing both buffers.
::testing::AssertionResult same(const Buffer& actual, const Buffer& expected);

}  // namespace hushring::testing
