// `footprint host|device` prints, as JSON, what the plugin allocates, pins and spends with 8 and with 256 connections.
// Both ends of each connection are in this process.
#include <sys/mman.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "kernels/cuda_handles.h"
#include "probes/allocations.h"
#include "probes/net_plugin.h"

namespace hushring::perf {
namespace {

using Json = nlohmann::ordered_json;
using Ends = std::array<NetPlugin::Connection, 2>;

constexpr size_t kLargest = 512 << 10;

size_t threads() {
  const std::filesystem::directory_iterator tasks("/proc/self/task");
  return std::distance(begin(tasks), end(tasks));
}

bool isPinned(uintptr_t address) {
  cudaPointerAttributes attributes{};
  cudaPointerGetAttributes(&attributes, reinterpret_cast<void*>(address));
  return attributes.type == cudaMemoryTypeHost;
}

// Asks CUDA about every resident page, so it needs no help from the plugin. softgpu does not touch memory that is
// registered, so in a range that begins pinned it asks about the other pages too.
size_t pinnedBytesIn(uintptr_t first, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  std::vector<char> candidates(bytes / page, 1);
  auto* const resident = reinterpret_cast<unsigned char*>(candidates.data());
  if (!isPinned(first) && mincore(reinterpret_cast<void*>(first), bytes, resident) != 0) return 0;
  const std::string_view pages(candidates.data(), candidates.size());
  size_t pinned = 0;
  for (size_t i = pages.find(1); i != std::string_view::npos; i = pages.find(1, i + 1)) {
    if (isPinned(first + i * page)) pinned += page;
  }
  return pinned;
}

size_t pinnedBytes() {
  constexpr size_t kSlice = 256 << 20;  // some mappings are vast and nearly empty
  size_t pinned = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find(" rw") == std::string::npos) continue;
    size_t dash = 0;
    const uintptr_t first = std::stoull(line, &dash, 16), last = std::stoull(line.substr(dash + 1), nullptr, 16);
    for (uintptr_t at = first; at < last; at += kSlice) pinned += pinnedBytesIn(at, std::min(kSlice, last - at));
  }
  return pinned;
}

double percentOfACoreWhileIdle() {
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  const std::clock_t start = std::clock();
  std::this_thread::sleep_for(std::chrono::seconds(1));
  return 100.0 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

class Rig {
 public:
  explicit Rig(bool onDevice)
      : plugin_("lo", onDevice), device_(onDevice ? allocateOnDevice<uint8_t>(2 * kLargest) : nullptr) {}

  // Each new connection carries a message, so that what is made at first use is counted.
  Json grow(size_t connections) {
    while (connections_.size() < connections) {
      const NetPlugin::Listener listener = plugin_.listen();
      transfer(connections_.emplace_back(plugin_.join(listener.handle, listener)), device_ ? 64 : kLargest);
    }
    return {{"threads", threads()}, {"pinned_bytes", device_ ? pinnedBytes() : 0}};
  }

  // With the device engine only the calling thread counts, as CUDA's own threads allocate.
  Json countAllocations() {
    const auto allocations = device_ ? allocationsOfThisThread : allocationsOfProcess;
    const size_t rounds = device_ ? 1 : 100;
    const std::array<size_t, 5> sizes = {0, 64, 4 << 10, 100'000, kLargest};
    const uint64_t atStart = allocations();
    for (const size_t bytes : sizes) transfer(connections_[0], bytes);
    const uint64_t before = allocations();
    for (size_t i = 0; i < rounds * sizes.size(); ++i) transfer(connections_[0], sizes[i % sizes.size()]);
    const uint64_t during = allocations() - before;
    return {{"while_setting_up", atStart}, {"messages", rounds * sizes.size()}, {"in_steady_state", during}};
  }

 private:
  void transfer(const Ends& ends, size_t bytes) {
    uint8_t* const memory = device_ ? device_.get() : host_.data();
    std::array<void*, 2> requests{};
    for (size_t i = 0; i < 2; ++i) {
      while (!requests[i]) requests[i] = plugin_.post(ends[i], {memory + i * kLargest, bytes});
    }
    for (; requests[0] || requests[1]; std::this_thread::yield()) {
      for (void*& request : requests) {
        if (request && plugin_.finished(request)) request = nullptr;
      }
    }
  }

  NetPlugin plugin_;
  std::vector<uint8_t> host_ = std::vector<uint8_t>(2 * kLargest);
  DeviceMemory<uint8_t> device_;
  std::vector<Ends> connections_;
};

Json measure(bool onDevice) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  useThrowAwayKey();

  Rig rig(onDevice);
  Json json;
  json["8"] = rig.grow(8);
  json["allocations"] = rig.countAllocations();
  json["256"] = rig.grow(256);
  if (!onDevice) json["idle_percent"] = percentOfACoreWhileIdle();
  return json;
}

}  // namespace
}  // namespace hushring::perf

int main(int argc, char** argv) try {
  const std::string engine = argc == 2 ? argv[1] : "";
  if (engine != "host" && engine != "device") throw std::invalid_argument("say host or device");
  std::cout << hushring::perf::measure(engine == "device") << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "footprint: " << error.what() << '\n';
  return 1;
}
