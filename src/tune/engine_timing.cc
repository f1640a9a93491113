#include "tune/engine_timing.h"

#include <numeric>

#include "crypto/record.h"
#include "engine/host_engine.h"
#include "kernels/device_engine.h"
#include "tune/plain_socket.h"
#include "tune/stopwatch.h"

namespace hushring::tuning {
namespace {

constexpr size_t kChunkBytes = kMaxChunkSegments * kSegmentBytes;
constexpr size_t kStagingBytes = kMaxChunkSegments * kStagingSlotBytes;
constexpr std::array<uint64_t, 10> kFittedKib = {1, 8, 32, 64, 96, 128, 256, 288, 448, 512};
constexpr std::array<uint64_t, 3> kHeldOutKib = {16, 192, 384};
// Passes over all samples, so that a disturbance spoils a part of each and not the whole of one.
constexpr unsigned kPasses = 5;
constexpr Timeout kTimeLimit = std::chrono::seconds(30);

std::vector<SealSample> plan(std::span<const uint64_t> kibibytes, unsigned width) {
  std::vector<SealSample> samples;
  for (const uint64_t kib : kibibytes) {
    const unsigned most = std::min<uint64_t>(width, divideRoundingUp<uint64_t>(kib << 10, kSegmentBytes));
    for (unsigned ways = 1; ways < most; ways *= 2) samples.push_back({kib << 10, ways});
    samples.push_back({kib << 10, most});
  }
  return samples;
}

class Timer {
 public:
  // `threadPool` is the host engine's, or null for the device engine.
  Timer(Engine& engine, ThreadPool* threadPool, Cipher cipher, uint8_t* plain)
      : engine_(engine), threadPool_(threadPool), key_(engine.prepare({.cipher = cipher})), plain_(plain) {}

  EngineTimes run(const RecordCost& record, unsigned repeats) {
    EngineTimes times{plan(kFittedKib, engine_.width()), plan(kHeldOutKib, engine_.width())};
    std::vector<SealSample*> samples;
    for (auto* list : {&times.fitted, &times.heldOut}) {
      for (SealSample& sample : *list) samples.push_back(&sample);
    }
    std::vector<std::vector<double>> passes(samples.size());
    for (unsigned pass = 0; pass < std::min(kPasses, repeats); ++pass) {
      for (size_t i = 0; i < samples.size(); ++i) {
        passes[i].push_back(medianMicroseconds(std::max(repeats / kPasses, 1U), [&] { sealAndOpen(*samples[i]); }));
      }
    }
    for (size_t i = 0; i < samples.size(); ++i) samples[i]->microseconds = median(passes[i]) / 2 + record.total();
    return times;
  }

 private:
  void sealAndOpen(const SealSample& sample) {
    Chunk chunk{.plain = plain_, .bytes = static_cast<uint32_t>(sample.bytes)};
    std::iota(chunk.stagingSlots.begin(), chunk.stagingSlots.end(), 0);
    // As in ChunkSizer, a small chunk for one thread is not handed off.
    const bool onTheSpot = threadPool_ && sample.ways == 1 && EngineCost::classOf(sample.bytes) == 0;
    for (const auto operation : {Engine::Operation::kSeal, Engine::Operation::kOpen}) {
      std::optional<Engine::Ticket> ticket;
      auto outcome = Engine::Outcome::kPending;
      const Stopwatch waited;
      spinUntil([&] {
        if (!ticket) ticket = engine_.start(operation, *key_, chunk, onTheSpot ? 0 : sample.ways);
        if (ticket) outcome = engine_.poll(*ticket);
        if (outcome != Engine::Outcome::kPending) return true;
        if (threadPool_) threadPool_->help();
        return waited.microseconds() > 1e3 * kTimeLimit.count();
      });
      if (outcome != Engine::Outcome::kDone) throw Error(Error::kInternal, "the engine refused or lost its own chunk");
    }
  }

  Engine& engine_;
  ThreadPool* threadPool_;
  std::unique_ptr<Engine::Key> key_;
  uint8_t* plain_;
};

}  // namespace

RecordCost RecordCost::measure(unsigned repeats) {
  std::array<uint8_t, kHeaderBytes> record{};
  HeaderStream headers(KeyRatchet(Secret(), "timing", Cipher::kAes128Gcm), kMaxRekeyBytes);
  const double header = medianMicroseconds(repeats, [&] { headers.seal({RecordKind::kData}, record); });

  SecretBytes<16> password;
  fillRandom(password);
  ListeningSocket listening({.ip = {127, 0, 0, 1}}, {});
  const std::unique_ptr<Socket> out = connectWithin(listening.address(), kTimeLimit);
  PlainAcceptor::sendGreeting(*out, password, 0, kTimeLimit);
  const std::optional<PlainAcceptor::Accepted> in = PlainAcceptor(std::move(listening), password).admit(kTimeLimit);
  if (!in) throw Error(Error::kSystem, "loopback does not work");
  const double bothEnds = medianMicroseconds(repeats, [&] {
    writeFully(*out, record, kTimeLimit);
    readFully(*in->socket, record, kTimeLimit);
  });
  return {header, bothEnds / 2};
}

EngineTimes timeHost(ThreadPool& threadPool, Cipher cipher, const RecordCost& record, unsigned repeats) {
  struct alignas(4096) Memory {
    std::array<uint8_t, kChunkBytes> plain;
    std::array<uint8_t, kStagingBytes> staging;
  };
  const auto memory = std::make_unique<Memory>();
  HostEngine engine(memory->staging, threadPool, Exposure::kPrivate);
  return Timer(engine, &threadPool, cipher, memory->plain.data()).run(record, repeats);
}

EngineTimes timeDevice(int device, Cipher cipher, const RecordCost& record, unsigned repeats) {
  const CudaDeviceGuard onDevice(device);
  DeviceEngine engine(device, kStagingBytes);
  engine.selfTest();
  const CudaStream stream = makeUrgentStream();
  const auto plain = allocateOnDevice<uint8_t>(kChunkBytes);
  const auto end = allocatePinned<EndWord>(1);
  const auto dismiss = [](EndWord* word) { std::atomic_ref(word->ended) = 1; };
  const std::unique_ptr<EndWord, decltype(dismiss)> dismissal(end.get());  // a free would wait for the worker
  engine.launchWorker(stream.get(), end[0]);
  return Timer(engine, nullptr, cipher, plain.get()).run(record, repeats);
}

std::string gpuName(int device) {
  cudaDeviceProp properties;
  checkCuda(cudaGetDeviceProperties(&properties, device), "no usable GPU");
  return properties.name;
}

}  // namespace hushring::tuning
