// allreduce RANK ID_FILE BYTES MARKER: one of the two ranks of a checked allreduce, on data that contains MARKER.
// It is an ordinary NCCL program, and knows nothing of Hushring.
#include <cuda_runtime.h>
#include <nccl.h>

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int kRanks = 2;

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

void check(ncclResult_t result) {
  if (result != ncclSuccess) throw std::runtime_error(ncclGetErrorString(result));
}

// Rank 0 leaves NCCL's id in a file, and the other waits for it.
ncclUniqueId shareId(int rank, const std::string& path) {
  ncclUniqueId id;
  if (rank == 0) {
    check(ncclGetUniqueId(&id));
    std::ofstream(path + ".draft", std::ios::binary).write(id.internal, sizeof id);
    std::filesystem::rename(path + ".draft", path);
  }
  while (!std::ifstream(path, std::ios::binary).read(id.internal, sizeof id)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return id;
}

// Numbers that differ from rank to rank, with the marker at the start of every KiB.
std::vector<uint32_t> contribution(int rank, size_t count, const std::string& marker) {
  constexpr size_t kStride = 1024 / sizeof(uint32_t);
  std::vector<uint32_t> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = i * (rank + 1);
  for (size_t i = 0; i + kStride <= count; i += kStride) marker.copy(reinterpret_cast<char*>(&values[i]), 1024);
  return values;
}

std::vector<uint32_t> allreduce(std::vector<uint32_t> values, ncclComm_t comm) {
  const size_t bytes = values.size() * sizeof(uint32_t);
  void* buffer = nullptr;
  check(cudaMalloc(&buffer, bytes));
  check(cudaMemcpy(buffer, values.data(), bytes, cudaMemcpyHostToDevice));
  check(ncclAllReduce(buffer, buffer, values.size(), ncclUint32, ncclSum, comm, cudaStreamDefault));
  check(cudaMemcpy(values.data(), buffer, bytes, cudaMemcpyDeviceToHost));
  check(cudaFree(buffer));
  return values;
}

void runRank(int rank, const std::string& idFile, size_t count, const std::string& marker) {
  ncclComm_t comm = nullptr;
  check(cudaSetDevice(0));
  check(ncclCommInitRank(&comm, kRanks, shareId(rank, idFile), rank));
  const std::vector<uint32_t> sums = allreduce(contribution(rank, count, marker), comm);
  check(ncclCommDestroy(comm));

  const std::vector<uint32_t> first = contribution(0, count, marker), second = contribution(1, count, marker);
  for (size_t i = 0; i < count; ++i) {
    if (sums[i] != first[i] + second[i]) throw std::runtime_error("sum " + std::to_string(i) + " is wrong");
  }
  std::printf("checked: all %zu sums are exact\n", count);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 5) throw std::invalid_argument("expected RANK ID_FILE BYTES MARKER");
    runRank(std::stoi(argv[1]), argv[2], std::stoul(argv[3]) / sizeof(uint32_t), argv[4]);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "allreduce: %s\n", error.what());
    return 1;
  }
}
