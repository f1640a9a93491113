// helper-probe PROGRAM [--quick]: what the copy helper in PROGRAM costs and how fast it is, and the rate at which one
// thread can have workers seal and open at once, with no network.
// helper-probe --pending-worker: fails if a worker that finds no room holds back a later kernel that would.
#include <cstdio>
#include <numeric>
#include <thread>

#include "filler.h"
#include "kernels/device/worker.h"
#include "kernels/device_engine.h"
#include "kernels/escort/sizing.h"
#include "kernels/helper/copy_helper.h"
#include "kernels/helper/stand_in.h"

namespace hushring {
namespace {

using namespace std::chrono_literals;
using helper::Copy;
using Clock = std::chrono::steady_clock;

constexpr size_t kChunkBytes = kMaxChunkSegments * kSegmentBytes;

double secondsSince(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

double freeMib() {
  size_t free = 0, total = 0;
  checkCuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return static_cast<double>(free) / (1 << 20);
}

// While a kernel spins, as NCCL's does whenever the helper is needed.
void measureHelper(const char* program, int copies) {
  const auto memory = allocateOnDevice<uint8_t>(kChunkBytes);
  const auto flags = allocatePinned<helper::StandInFlags>(1);
  const CudaStream stream = makeUrgentStream();
  const double before = freeMib();
  const auto launched = Clock::now();
  helper::CopyHelper helper(program, 1min);
  helper.process().awaitStart();
  std::printf("The helper starts in %.2f s, and takes %.0f MiB of the GPU's memory\n\n", secondsSince(launched),
              before - freeMib());

  const auto attachment = helper.attach(memory.get(), kChunkBytes);
  const uint64_t there = helper.reach(memory.get(), kChunkBytes).value_or(helper::CopyHelper::Reach{}).address;
  helper::launchStandIn(stream.get(), flags[0], nullptr, 30s);
  std::printf("%-16s %8s %10s %8s\n", "copy", "bytes", "us", "GB/s");
  for (const auto& [kind, name] :
       {std::pair(Copy::kRead, "read"), {Copy::kWrite, "write"}, {Copy::kWriteInOrder, "write in order"}}) {
    for (const size_t bytes : {size_t{128}, kSegmentBytes, kChunkBytes}) {
      const Copy copy{kind, there, 0, bytes};
      helper.copy({&copy, 1});
      const auto start = Clock::now();
      for (int i = 0; i < copies; ++i) helper.copy({&copy, 1});
      const double each = secondsSince(start) / copies;
      std::printf("%-16s %8zu %10.1f %8.2f\n", name, bytes, each * 1e6, static_cast<double>(bytes) / each / 1e9);
    }
  }
  std::atomic_ref(flags[0].released) = 1;
}

bool reaches(uint32_t& word, uint32_t value) {
  for (const auto start = Clock::now(); secondsSince(start) < 3; std::this_thread::sleep_for(100us)) {
    if (std::atomic_ref(word) >= value) return true;
  }
  return false;
}

// The stand-in for NCCL's kernel runs first with no worker, which shows that it has room.
void probePendingWorker() {
  DeviceEngine engine(0, kMaxChunkSegments * kStagingSlotBytes);
  const auto flags = allocatePinned<helper::StandInFlags>(4);
  const auto status = allocatePinned<uint32_t>(1);
  const CudaStream urgent = makeUrgentStream();
  std::array<CudaStream, 2> ordinary;
  for (CudaStream& each : ordinary) {
    cudaStream_t stream = nullptr;
    checkCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    each.reset(stream);
  }
  const auto standInStarts = [&](helper::StandInFlags& own) {
    helper::launchStandIn(ordinary[1].get(), own, nullptr, 0s);
    return reaches(own.started, 1);
  };
  standInStarts(flags[1]);  // loads it, which may need an idle GPU
  const bool filled = reaches(flags[0].started, launchFiller(ordinary[0].get(), flags[0], 10s));
  const bool fits = standInStarts(flags[2]);
  engine.launchWorker(urgent.get(), {.lingerNanoseconds = 1, .status = status.get()}, 1);
  std::this_thread::sleep_for(100ms);
  const bool passes = standInStarts(flags[3]), pending = std::atomic_ref(status[0]) == 0;
  std::atomic_ref(flags[0].released) = 1;
  checkCuda(cudaDeviceSynchronize(), "waiting for the kernels");
  if (!filled || !fits || !pending)
    throw Error(Error::kCuda, "cannot leave room for a small kernel and none for a worker");
  if (!passes) throw Error(Error::kCuda, "a worker that has no room holds back a later kernel that has");
  std::puts("A worker that has no room does not hold back a later kernel that has");
}

// In GB/s each way. Each lane seals a chunk and opens it again, and half of the lanes are at each step.
double duplexRate(unsigned blocks, size_t chunkBytes, size_t lanes, size_t rounds) {
  DeviceEngine engine(0, lanes * kMaxChunkSegments * kStagingSlotBytes, blocks);
  const auto plain = allocateOnDevice<uint8_t>(lanes * chunkBytes);
  const auto key = engine.prepare(TrafficKey());  // for data that goes nowhere
  const CudaStream stream = makeUrgentStream();
  const auto end = allocatePinned<EndWord>(1);
  const auto dismiss = [](EndWord* word) { std::atomic_ref(word->ended) = 1; };
  const std::unique_ptr<EndWord, decltype(dismiss)> dismissal(end.get());  // before anything is freed
  engine.launchWorker(stream.get(), end[0]);

  struct Lane {
    Chunk chunk;
    size_t steps = 0;
    std::optional<Engine::Ticket> ticket;
  };
  std::vector<Lane> all(lanes);
  for (size_t i = 0; i < lanes; ++i) {
    all[i].chunk = {.plain = &plain[i * chunkBytes], .bytes = static_cast<uint32_t>(chunkBytes)};
    std::iota(all[i].chunk.stagingSlots.begin(), all[i].chunk.stagingSlots.end(), i * kMaxChunkSegments);
  }
  const auto start = Clock::now();
  for (size_t finished = 0; finished < lanes;) {
    if (secondsSince(start) > 60) throw Error(Error::kCuda, "the worker does not finish");
    for (auto& [chunk, steps, ticket] : all) {
      if (steps == 2 * rounds || (&chunk >= &all[lanes / 2].chunk && all[0].steps == 0)) continue;
      const auto operation = steps % 2 ? Engine::Operation::kOpen : Engine::Operation::kSeal;
      if (!ticket) ticket = engine.start(operation, *key, chunk, chunk.segments());
      const Engine::Outcome outcome = ticket ? engine.poll(*ticket) : Engine::Outcome::kPending;
      if (outcome == Engine::Outcome::kPending) continue;
      if (outcome != Engine::Outcome::kDone) throw Error(Error::kCuda, "a chunk did not open");
      ticket.reset();
      finished += ++steps == 2 * rounds;
    }
  }
  return static_cast<double>(lanes * rounds * chunkBytes) / secondsSince(start) / 1e9;
}

void measureDuplex(bool quick) {
  int multiprocessors = 0;
  checkCuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0), "counting SMs");
  std::printf("\n%-16s %8s %14s\n", "link GB/s", "blocks", "GB/s each way");
  for (const double link : {3.125, 12.5, 25.0, 50.0}) {
    const unsigned blocks = escort::blocksForLinks(link, Cipher::kAes128Gcm, multiprocessors);
    std::printf("%-16.1f %8u %14.1f\n", link, blocks,
                quick ? duplexRate(blocks, 64, 2, 1) : duplexRate(blocks, kChunkBytes, 12, 400));
  }
}

}  // namespace
}  // namespace hushring

int main(int argc, char** argv) try {
  if (argc == 2 && std::string_view(argv[1]) == "--pending-worker") return hushring::probePendingWorker(), 0;
  const bool quick = argc == 3 && std::string_view(argv[2]) == "--quick";
  if (argc != 2 + quick) throw std::invalid_argument("usage: helper-probe PROGRAM [--quick] | --pending-worker");
  hushring::measureHelper(argv[1], quick ? 1 : 50);
  hushring::measureDuplex(quick);
} catch (const std::exception& error) {
  std::fprintf(stderr, "helper-probe: %s\n", error.what());
  return 1;
}
