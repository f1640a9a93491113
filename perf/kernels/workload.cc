// What kernel_report.py profiles: the engine seals or opens chunks of 512 KiB under a key that it has used before.
// Every job is posted before the worker starts, so there is no idle polling to count.
#include <CLI/CLI.hpp>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "kernels/device_engine.h"
#include "kernels/worker.h"

namespace hushring {
namespace {

constexpr uint32_t kChunkBytes = kMaxChunkSegments * kSegmentBytes;

struct Options {
  bool open = false, aes256 = false;
  unsigned chunks = 1, ways = 1;
};

void run(const Options& options) {
  DeviceEngine engine(0, (options.chunks + 1) * kMaxChunkSegments * kCellBytes, 1);
  const CudaStream stream = makeUrgentStream();
  const auto plain = allocateOnDevice<uint8_t>(kChunkBytes);
  const auto end = allocatePinned<EndWord>(1);
  end[0].ended = 1;
  TrafficKey traffic;
  traffic.cipher = options.aes256 ? Cipher::kAes256Gcm : Cipher::kAes128Gcm;
  const auto key = engine.prepare(traffic);
  const auto gcm = Gcm::create(traffic.key());

  // Ciphertext of zeros is as good as random for the tables, and sealing makes its own.
  const auto work = [&](Engine::Operation operation, unsigned chunks, uint32_t bytes) {
    std::vector<Engine::Ticket> tickets;
    for (unsigned n = 0; n < chunks; ++n) {
      Chunk chunk{.plain = plain.get(), .bytes = bytes, .message = n, .endsMessage = true};
      std::iota(chunk.cells.begin(), chunk.cells.end(), n * kMaxChunkSegments);
      for (uint32_t i = 0; i < chunk.segments(); ++i) {
        uint8_t *cell = &engine.staging()[chunk.cells[i] * kCellBytes], *text = cell + kCellTextOffset;
        gcm->seal(traffic.nonce(n, chunk.position(i)), {}, {text, chunk.segmentBytes(i)}, text, cell + kCellTagOffset);
      }
      const auto ticket = engine.start(operation, *key, chunk, options.ways);
      if (!ticket) throw Error(Error::kUsage, "too many chunks");
      tickets.push_back(*ticket);
    }
    engine.launchWorker(stream.get(), end[0]);
    checkCuda(cudaStreamSynchronize(stream.get()), "running the worker");
    for (const Engine::Ticket ticket : tickets) {
      if (engine.poll(ticket) != Engine::Outcome::kDone) throw Error(Error::kInternal, "a chunk failed");
    }
  };
  work(Engine::Operation::kOpen, 1, 16);
  work(options.open ? Engine::Operation::kOpen : Engine::Operation::kSeal, options.chunks, kChunkBytes);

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
  app.add_flag("--open", options.open, "Open instead of sealing");
  app.add_flag("--aes256", options.aes256, "AES-256 instead of AES-128");
  app.add_option("--chunks", options.chunks, "Chunks of 512 KiB")->check(CLI::Range(0, 16));
  app.add_option("--ways", options.ways, "Blocks to split each chunk over");
  CLI11_PARSE(app, argc, argv);
  hushring::run(options);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "workload: " << error.what() << '\n';
  return 1;
}
