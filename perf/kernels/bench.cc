// kernel-bench: the worker's speed on this GPU, as JSON. Figures from an emulated GPU mean nothing.
#include <CLI/CLI.hpp>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/thread.h"
#include "kernels/key_table.h"

namespace hushring {
namespace {

using Clock = std::chrono::steady_clock;
using Json = nlohmann::ordered_json;

struct Plan {
  unsigned stagingSlots;  // that one launch works through
  unsigned repeats;       // of each launch; the median counts
  unsigned chunks;        // timed one by one, for each chunk size
  std::vector<unsigned> blocks;
  std::vector<uint32_t> chunkBytes;
};

// The first run only warms up.
template <class Body>
double medianSeconds(unsigned repeats, Body body) {
  body();
  std::vector<double> seconds(repeats);
  for (double& taken : seconds) {
    const auto start = Clock::now();
    body();
    taken = std::chrono::duration<double>(Clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return seconds[repeats / 2];
}

TrafficKey keyFor(Cipher cipher) {
  TrafficKey key;
  key.cipher = cipher;
  fillRandom(key.material);
  return key;
}

// The worker with a full mailbox. This bypasses the engine, which has no pageable staging.
class Saturated {
 public:
  enum Staging {
    kDevice,    // no bus at all: what the multiprocessors can do
    kPinned,    // as over TCP
    kPageable,  // device staging and a copy, since a kernel cannot reach pageable memory
  };

  explicit Saturated(const Plan& plan) : plan_(plan) {
    mailbox_.describe(memory_);
    keys_.describe(memory_);
    checkCuda(loadWorkerKernel(), "loading the worker");
    checkCuda(cudaMemset(claims_.get(), 0, sizeof(Claims)), "clearing the claims");
    checkCuda(cudaMemset(plain_.get(), 1, plan.stagingSlots * kSegmentBytes), "filling the plaintext");
    for (const Cipher cipher : kCiphers) slots_[cipher] = keys_.take(keyFor(cipher));
  }

  Json measure(Cipher cipher, Staging staging, unsigned blocks) {
    const auto rate = [&](Work work) {
      return plan_.stagingSlots * kSegmentBytes / 1e9 /
             medianSeconds(plan_.repeats, [&] { run(cipher, work, staging, blocks); });
    };
    const double seal = rate(kSeal), open = rate(kOpen), both = rate(kBoth);
    if (faults_[0]) throw Error(Error::kCuda, "the worker refused what it had sealed");
    return {{"cipher", cipherName(cipher)},
            {"staging", std::array{"device", "pinned", "pageable"}[staging]},
            {"blocks", blocks},
            {"seal_gb_s", seal},
            {"open_gb_s", open},
            {"each_way_gb_s", both / 2}};
  }

 private:
  static constexpr uint16_t kJobSegments = 2;

  // With kBoth, jobs seal and open in turn. All but kSeal need staging to have been sealed under the same key.
  enum Work { kSeal, kOpen, kBoth };

  void run(Cipher cipher, Work work, Staging staging, unsigned blocks) {
    const uint16_t slot = slots_.at(cipher).value_or(0);
    for (size_t stagingSlot = 0; stagingSlot < plan_.stagingSlots; stagingSlot += kJobSegments) {
      const bool seals = work == kBoth ? stagingSlot / kJobSegments % 2 == 0 : work == kSeal;
      Job job{.plain = plain_.get() + stagingSlot * kSegmentBytes,
              .message = stagingSlot,
              .bytes = kJobSegments * kSegmentBytes,
              .key = slot,
              .kind = cipherJob(cipher, seals ? Engine::Operation::kSeal : Engine::Operation::kOpen),
              .keyIsCached = keys_.isCached(slot)};
      std::iota(job.stagingSlots, job.stagingSlots + kJobSegments, stagingSlot);
      mailbox_.post({&job, 1});
    }
    memory_.staging = staging == kPinned ? pinned_.get() : onDevice_.get();
    if (staging == kPageable && work != kSeal) copy(onDevice_.get(), pageable_.data(), cudaMemcpyHostToDevice);
    checkCuda(launchWorkerKernel(memory_, {}, blocks, nullptr), "launching the worker");
    if (staging == kPageable && work != kOpen) copy(pageable_.data(), onDevice_.get(), cudaMemcpyDeviceToHost);
    checkCuda(cudaDeviceSynchronize(), "running the worker");
    if (!mailbox_.activity().idle()) throw Error(Error::kCuda, "the worker left jobs undone");
    keys_.noteCached(slot);
  }

  void copy(void* to, const void* from, cudaMemcpyKind direction) const {
    checkCuda(cudaMemcpy(to, from, pageable_.size(), direction), "copying staging");
  }

  const Plan& plan_;
  Mailbox mailbox_{plan_.stagingSlots};
  KeyTable keys_{kCiphers.size(), mailbox_};
  std::map<Cipher, std::optional<uint16_t>> slots_;
  std::vector<uint8_t> pageable_ = std::vector<uint8_t>(plan_.stagingSlots * kStagingSlotBytes);
  const PinnedMemory<uint8_t> pinned_ = allocatePinned<uint8_t>(pageable_.size());
  const DeviceMemory<uint8_t> onDevice_ = allocateOnDevice<uint8_t>(pageable_.size());
  const DeviceMemory<uint8_t> plain_ = allocateOnDevice<uint8_t>(plan_.stagingSlots * kSegmentBytes);
  const PinnedMemory<uint32_t> faults_ = allocatePinned<uint32_t>(1);
  const DeviceMemory<Claims> claims_ = allocateOnDevice<Claims>(1);
  WorkerMemory memory_{.faults = faults_.get(), .claims = claims_.get()};
};

void finish(DeviceEngine& engine, Engine::Operation operation, const Engine::Key& key, const Chunk& chunk) {
  const auto ticket = engine.start(operation, key, chunk, chunk.segments());
  if (!ticket) throw Error(Error::kInternal, "an idle engine was full");
  const auto deadline = Clock::now() + std::chrono::seconds(30);
  Engine::Outcome outcome;
  while ((outcome = engine.poll(*ticket)) == Engine::Outcome::kPending && Clock::now() < deadline) cpuRelax();
  if (outcome != Engine::Outcome::kDone) throw Error(Error::kCuda, "a chunk was refused or never finished");
}

// From start to poll for one chunk at a time, with a worker waiting, as under NCCL.
Json measureChunks(DeviceEngine& engine, const Plan& plan) {
  const CudaStream stream = makeUrgentStream();
  const auto plain = allocateOnDevice<uint8_t>(kMaxChunkSegments * kSegmentBytes);
  const auto key = engine.prepare(keyFor(Cipher::kAes128Gcm));
  const auto end = allocatePinned<EndWord>(1);
  const auto dismiss = [](EndWord* word) { std::atomic_ref(word->ended) = 1; };
  const std::unique_ptr<EndWord, decltype(dismiss)> dismissal(end.get());  // before anything is freed
  engine.launchWorker(stream.get(), end[0]);

  Json rows = Json::array();
  for (const uint32_t bytes : plan.chunkBytes) {
    Chunk chunk{.plain = plain.get(), .bytes = bytes};
    std::iota(chunk.stagingSlots.begin(), chunk.stagingSlots.end(), 0);
    const double seal = medianSeconds(plan.chunks, [&] { finish(engine, Engine::Operation::kSeal, *key, chunk); });
    const double open = medianSeconds(plan.chunks, [&] { finish(engine, Engine::Operation::kOpen, *key, chunk); });
    rows.push_back({{"bytes", bytes},
                    {"seal_us", seal * 1e6},
                    {"open_us", open * 1e6},
                    {"seal_gb_s", bytes / seal / 1e9},
                    {"open_gb_s", bytes / open / 1e9}});
  }
  return rows;
}

// The speed targets that only a GPU can show, with staging on the device.
Json targets(const Json& rows) {
  constexpr unsigned kMostBlocks = 20;
  double eachWay = 0, oneBlock = 0;
  for (const Json& row : rows) {
    if (row["staging"] != "device") continue;
    if (row["blocks"] <= kMostBlocks) eachWay = std::max<double>(eachWay, row["each_way_gb_s"]);
    if (row["blocks"] == 1 && row["cipher"] == cipherName(Cipher::kAes128Gcm)) oneBlock = row["seal_gb_s"];
  }
  const auto verdict = [](const char* what, double rate, double least) {
    return Json{{"what", what}, {"gb_s", rate}, {"at_least", least}, {"verdict", rate >= least ? "met" : "MISSED"}};
  };
  return {verdict("sealing and opening at once, each way, on at most 20 multiprocessors, best cipher", eachWay, 50),
          verdict("sealing on one multiprocessor, aes128-gcm", oneBlock, 5.5)};
}

Json measure(int device, bool quick) {
  const CudaDeviceGuard onDevice(device);
  cudaDeviceProp properties;
  checkCuda(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
  Plan plan = quick ? Plan{4, 1, 1, {1, 2}, {64, 64 << 10}}
                    : Plan{4096,
                           7,
                           501,
                           {1, 2, 4, 8, 12, 16, 20, 32, 64},
                           {64, 4 << 10, 16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10}};
  std::erase_if(plan.blocks, [&](int blocks) { return blocks > properties.multiProcessorCount; });

  DeviceEngine engine(device, kMaxChunkSegments * kStagingSlotBytes);
  engine.selfTest();
  Json report = {{"gpu", properties.name},
                 {"multiprocessors", properties.multiProcessorCount},
                 {"ghash", ghashForm()},
                 {"default_blocks", engine.width()},
                 {"chunks", measureChunks(engine, plan)}};
  Saturated saturated(plan);
  for (const Cipher cipher : kCiphers) {
    for (const unsigned blocks : plan.blocks) {
      for (const auto staging : {Saturated::kDevice, Saturated::kPinned}) {
        report["blocks"].push_back(saturated.measure(cipher, staging, blocks));
      }
    }
  }
  for (const auto staging : {Saturated::kPinned, Saturated::kPageable}) {
    report["staging"].push_back(saturated.measure(Cipher::kAes128Gcm, staging, engine.width()));
  }
  report["targets"] = targets(report["blocks"]);
  return report;
}

}  // namespace
}  // namespace hushring

int main(int argc, char** argv) try {
  int device = 0;
  bool quick = false;
  CLI::App app("Measures the worker kernel against block count, kind of staging and chunk size");
  app.add_option("--device", device, "The GPU's ordinal");
  app.add_flag("--quick", quick, "Tiny sizes, only to see that everything runs");
  CLI11_PARSE(app, argc, argv);
  std::cout << hushring::measure(device, quick).dump(2) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "kernel-bench: " << error.what() << '\n';
  return 1;
}
