// nccl-pair [BYTES...]: times NCCL's allreduce between two nodes on one GPU, on the network that NCCL_NET names.
//
// Two processes would take turns on the GPU, and their times would be those of its switches. So both ranks are threads
// of one process. NCCL knows one host id in a process, and therefore each thread loads a copy of NCCL of its own.
#include <dlfcn.h>
#include <link.h>
#include <nccl.h>
#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <cstdio>
#include <filesystem>
#include <thread>

#include "base/file.h"
#include "kernels/cuda_handles.h"

namespace hushring {
namespace {

using Clock = std::chrono::steady_clock;
using Microseconds = std::chrono::duration<double, std::micro>;

constexpr int kRounds = 5;

void* load(const std::string& name) {
  void* const library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw Error(Error::kUsage, "cannot load NCCL: ", dlerror());
  return library;
}

void* loadAgain(void* library) {
  link_map* loaded = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, &loaded);
  const int copy = memfd_create("libnccl", MFD_CLOEXEC);  // stays open, since its name is the library's
  const std::string path = concat("/proc/self/fd/", copy);
  writeAll(Descriptor(dup(copy)), asBytes(readFile(loaded->l_name, std::filesystem::file_size(loaded->l_name))), path);
  return load(path);
}

#define NCCL(library, function, ...)                                                                    \
  if (const int status = reinterpret_cast<decltype(&function)>(dlsym(library, #function))(__VA_ARGS__)) \
  throw Error(Error::kRemote, #function " returned ", status)

class Rank {
 public:
  Rank(void* nccl, int rank, size_t bytes, std::barrier<>& both)
      : nccl_(nccl),
        rank_(rank),
        both_(both),
        values_(bytes / sizeof(int)),
        input_(allocateOnDevice<int>(values_.size())),
        output_(allocateOnDevice<int>(values_.size())) {
    for (size_t i = 0; i < values_.size(); ++i) values_[i] = static_cast<int>(i % 100'003) + rank;
    checkCuda(cudaMemcpy(input_.get(), values_.data(), bytes, cudaMemcpyHostToDevice), "filling the input");
    cudaStream_t stream = nullptr;
    checkCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    stream_.reset(stream);
  }

  void run(const ncclUniqueId& id, const std::vector<size_t>& sizes) {
    NCCL(nccl_, ncclCommInitRank, &comm_, 2, id, rank_);
    for (const size_t bytes : sizes) measure(bytes);
    NCCL(nccl_, ncclCommDestroy, comm_);
  }

 private:
  // For each allreduce of a burst: the time until all have ended, and the launching thread's part of that.
  std::pair<double, double> burst(size_t count, int length) {
    both_.arrive_and_wait();
    const auto start = Clock::now();
    for (int i = 0; i < length; ++i) {
      NCCL(nccl_, ncclAllReduce, input_.get(), output_.get(), count, ncclInt, ncclSum, comm_, stream_.get());
    }
    const Microseconds launching = Clock::now() - start;
    checkCuda(cudaStreamSynchronize(stream_.get()), "running NCCL's kernel");
    return {Microseconds(Clock::now() - start).count() / length, launching.count() / length};
  }

  void measure(size_t bytes) {
    const size_t count = bytes / sizeof(int);
    const double first = burst(count, 1).first;
    const int length = static_cast<int>(std::clamp<size_t>((size_t{32} << 20) / (bytes + 1), 2, 50));
    std::array<std::pair<double, double>, kRounds> rounds;
    checkCuda(cudaMemsetAsync(output_.get(), 0xff, bytes, stream_.get()), "clearing the output");
    for (auto& round : rounds) round = burst(count, length);
    both_.arrive_and_wait();
    checkCuda(cudaMemcpy(values_.data(), output_.get(), bytes, cudaMemcpyDeviceToHost), "reading the output");
    for (size_t i = 0; i < count; ++i) {
      if (values_[i] != static_cast<int>(i % 100'003) * 2 + 1)
        throw Error(Error::kInternal, "element ", i, " is wrong");
    }
    both_.arrive_and_wait();
    std::ranges::sort(rounds);
    const auto [each, launch] = rounds[kRounds / 2];
    if (rank_ == 0) std::printf("%12zu %10.1f %8.2f %10.1f %10.0f\n", bytes, each, bytes / each / 1e3, launch, first);
  }

  void* const nccl_;
  const int rank_;
  std::barrier<>& both_;
  std::vector<int> values_;
  const DeviceMemory<int> input_, output_;
  CudaStream stream_;
  ncclComm_t comm_ = nullptr;
};

// The other rank may be waiting in NCCL, so there is no unwinding.
template <class Body>
void orExit(Body body) noexcept {
  try {
    body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "nccl-pair: %s\n", error.what());
    _exit(1);
  }
}

void measure(const std::vector<size_t>& sizes) {
  setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
  setenv("NCCL_RAS_ENABLE", "0", 1);
  setenv("LOCAL_WORLD_SIZE", "1", 1);
  // One rank's kernel must never wait behind the other's, nor for a call that needs the GPU idle.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  setenv("NCCL_SET_STACK_SIZE", "1", 0);

  void* const original = load("libnccl.so.2");
  std::barrier both(2);
  std::vector<std::unique_ptr<Rank>> ranks;
  for (void* const nccl : {original, loadAgain(original)}) {
    // A communicator of its own makes each copy read its host id, and start the plugin, before there are threads.
    setenv("NCCL_HOSTID", concat("node", ranks.size()).c_str(), 1);
    ncclUniqueId id;
    ncclComm_t alone = nullptr;
    NCCL(nccl, ncclGetUniqueId, &id);
    NCCL(nccl, ncclCommInitRank, &alone, 1, id, 0);
    ranks.push_back(std::make_unique<Rank>(nccl, ranks.size(), std::ranges::max(sizes), both));
  }

  ncclUniqueId id;
  NCCL(original, ncclGetUniqueId, &id);
  std::printf("%12s %10s %8s %10s %10s\n", "bytes", "us", "GB/s", "launch us", "first us");
  std::jthread second([&] { orExit([&] { ranks[1]->run(id, sizes); }); });
  orExit([&] { ranks[0]->run(id, sizes); });
}

}  // namespace
}  // namespace hushring

int main(int argc, char** argv) {
  using namespace hushring;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  orExit([&] {
    std::vector<size_t> sizes;
    for (const char* word : std::span(argv, argc).subspan(1)) {
      const std::optional<uint64_t> bytes = parseSize(word);
      if (!bytes || *bytes < sizeof(int)) throw Error(Error::kUsage, '"', word, "\" is not a size of 4 bytes or more");
      sizes.push_back(*bytes);
    }
    measure(sizes.empty() ? std::vector<size_t>{64, 64 << 10, 1 << 20, 16 << 20, 128 << 20} : sizes);
  });
}
