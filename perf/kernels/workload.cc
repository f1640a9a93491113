// What kernel_report.py profiles: the engine works on chunks of 512 KiB under a key that it has used before.
// Every job is posted before the worker starts, so there is no idle polling to count.
#include <CLI/CLI.hpp>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "engine/hear/host.h"
#include "kernels/device/worker.h"
#include "kernels/device_engine.h"

namespace hushring {
namespace {

constexpr uint32_t kChunkBytes = kMaxChunkSegments * kSegmentBytes;

struct Options {
  std::string job = "seal";
  std::string cipher{cipherName(Cipher::kAes128Gcm)};
  bool floats = false;
  unsigned chunks = 1, ways = 1;
};

void finish(DeviceEngine& engine, const std::vector<std::optional<Engine::Ticket>>& tickets) {
  const CudaStream stream = makeUrgentStream();
  const auto end = allocatePinned<EndWord>(1);
  end[0].ended = 1;
  engine.launchWorker(stream.get(), end[0]);
  checkCuda(cudaStreamSynchronize(stream.get()), "running the worker");
  for (const auto& ticket : tickets) {
    if (!ticket) throw Error(Error::kUsage, "too many chunks");
    if (engine.poll(*ticket) != Engine::Outcome::kDone) throw Error(Error::kInternal, "a chunk failed");
  }
}

void runCipher(const Options& options, const TrafficKey& traffic) {
  DeviceEngine engine(0, (options.chunks + 1) * kMaxChunkSegments * kStagingSlotBytes, 1);
  const auto plain = allocateOnDevice<uint8_t>(kChunkBytes);
  const auto key = engine.prepare(traffic);
  const auto aead = traffic.aead();

  // Ciphertext of zeros is as good as random for the tables, and sealing makes its own.
  const auto work = [&](Engine::Operation operation, unsigned chunks, uint32_t bytes) {
    std::vector<std::optional<Engine::Ticket>> tickets;
    for (unsigned n = 0; n < chunks; ++n) {
      Chunk chunk{.plain = plain.get(), .bytes = bytes, .message = n, .endsMessage = true};
      std::iota(chunk.stagingSlots.begin(), chunk.stagingSlots.end(), n * kMaxChunkSegments);
      for (uint32_t i = 0; i < chunk.segments(); ++i) {
        uint8_t *stagingSlot = &engine.staging()[chunk.stagingSlots[i] * kStagingSlotBytes],
                *text = stagingSlot + kSlotTextOffset;
        aead->seal(traffic.nonce(n, chunk.position(i)), {}, {text, chunk.segmentBytes(i)}, text,
                   stagingSlot + kSlotTagOffset);
      }
      tickets.push_back(engine.start(operation, *key, chunk, options.ways));
    }
    finish(engine, tickets);
  };
  work(Engine::Operation::kOpen, 1, 16);
  work(options.job == "open" ? Engine::Operation::kOpen : Engine::Operation::kSeal, options.chunks, kChunkBytes);
}

// int32 unverified, which is the masks alone, or float32 as the C API sums it by default. The first of two contributors
// has two keystreams. All that travels lies in pinned memory.
void runHear(const Options& options, const TrafficKey& traffic) {
  DeviceEngine engine(0, 2 * kMaxChunkSegments * kStagingSlotBytes, options.ways);
  const hear::Keys raw{traffic, traffic};
  const auto keys = engine.prepare(raw);
  const auto plain = allocateOnDevice<uint8_t>(kChunkBytes);
  const DataType type = options.floats ? DataType::kFloat32 : DataType::kInt32;
  uint8_t* const codewords = engine.staging().data();
  hear::Pass pass{.format = hear::choose(type, ReduceOp::kSum, 2, {options.floats}).format.value_or(hear::Format{}),
                  .count = kChunkBytes / sizeOf(type),
                  .plain = plain.get(),
                  .exponents = codewords + kChunkBytes,
                  .codewords = codewords,
                  .tags = codewords + kChunkBytes + kChunkBytes / 4};
  finish(engine, {engine.start(pass.slice(0, 1), keys.get())});

  // What a lone contributor sends is a genuine total.
  hear::Pass alone = pass;
  alone.format.contributors = 1;
  alone.plain = codewords;
  const hear::HostKeys hostKeys(raw);
  if (hear::runOnHost(alone, &hostKeys) != Engine::Outcome::kDone) throw Error(Error::kInternal, "masking failed");

  using Kind = hear::Pass::Kind;
  pass.kind = options.job == "mask" ? Kind::kMask : options.job == "unmask" ? Kind::kUnmask : Kind::kFindExponents;
  std::vector<std::optional<Engine::Ticket>> tickets(options.chunks);
  for (auto& ticket : tickets) ticket = engine.start(pass, keys.get());
  finish(engine, tickets);
}

void run(const Options& options) {
  const TrafficKey traffic{.cipher = Settings::parse({{"HUSHRING_CIPHER", options.cipher}}).cipher};
  options.job == "seal" || options.job == "open" ? runCipher(options, traffic) : runHear(options, traffic);
  std::cout << nlohmann::json{{"bytes", uint64_t{options.chunks} * kChunkBytes},
                              {"ghash", ghashForm()},
                              {"shared_bytes", workerSharedBytes()}}
            << '\n';
}

}  // namespace
}  // namespace hushring

int main(int argc, char** argv) try {
  hushring::Options options;
  CLI::App app("Gives the worker kernel a fixed amount of work");
  app.add_option("--job", options.job)->check(CLI::IsMember({"seal", "open", "mask", "unmask", "exponents"}));
  app.add_flag("--floats", options.floats, "For HEAR: verified float32 instead of unverified int32");
  app.add_option("--cipher", options.cipher, "As in HUSHRING_CIPHER");
  app.add_option("--chunks", options.chunks, "Chunks of 512 KiB")->check(CLI::Range(0, 16));
  app.add_option("--ways", options.ways, "Blocks to split each chunk over");
  CLI11_PARSE(app, argc, argv);
  hushring::run(options);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "workload: " << error.what() << '\n';
  return 1;
}
