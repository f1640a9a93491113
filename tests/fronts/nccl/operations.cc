#include "fronts/nccl/operations.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <thread>

#include "base/text.h"

namespace hushring::test {
namespace {

using Data = std::vector<uint8_t>;

constexpr size_t kGuardBytes = 256;
constexpr uint8_t kUntouched = 0xEE;

struct Call {
  size_t block;  // bytes
  int rank, ranks;
  uint32_t seed;
  ncclComm_t comm;
  cudaStream_t stream;
  uint8_t *input, *output;

  int root() const { return static_cast<int>(seed % ranks); }
  size_t words() const { return (block + 3) / 4; }
};

// Block `index` of a rank's input.
std::vector<uint32_t> wordsOf(const Call& call, int rank, int index) {
  std::vector<uint32_t> words(call.words());
  uint64_t state = uint64_t{call.seed} << 32 | rank << 16 | index;
  for (uint32_t& word : words) {
    state = state * 6364136223846793005 + 1442695040888963407;
    word = (state ^ state >> 29) * 0xBF58476D1CE4E5B9 >> 32;
  }
  return words;
}

Data bytesOf(const std::vector<uint32_t>& words, size_t count) {
  const auto* const first = reinterpret_cast<const uint8_t*>(words.data());
  return {first, first + count};
}

Data blockOf(const Call& call, int rank, int index = 0) { return bytesOf(wordsOf(call, rank, index), call.block); }

Data sumOf(const Call& call, int index = 0) {
  std::vector<uint32_t> sum(call.words());
  for (int rank = 0; rank < call.ranks; ++rank) {
    std::ranges::transform(sum, wordsOf(call, rank, index), sum.begin(), std::plus());
  }
  return bytesOf(sum, call.block);
}

Data joined(int count, const std::function<Data(int)>& block) {
  Data all;
  for (int i = 0; i < count; ++i) {
    const Data next = block(i);
    all.insert(all.end(), next.begin(), next.end());
  }
  return all;
}

void exchange(const Call& c, int to, size_t sendAt, int from, size_t receiveAt) {
  check(ncclSend(c.input + sendAt, c.block, ncclUint8, to, c.comm, c.stream));
  check(ncclRecv(c.output + receiveAt, c.block, ncclUint8, from, c.comm, c.stream));
}

// Small whole numbers, whose sums are exact in any order.
Data floatsOf(const Call& call, int firstRank, int endRank) {
  std::vector<float> sums(call.words());
  for (int rank = firstRank; rank < endRank; ++rank) {
    const auto add = [&](float sum, uint32_t word) { return sum + static_cast<float>(word % 1024); };
    std::ranges::transform(sums, wordsOf(call, rank, 0), sums.begin(), add);
  }
  const auto* const first = reinterpret_cast<const uint8_t*>(sums.data());
  return {first, first + call.block};
}

// Whole numbers below 16, whose sums bfloat16 holds exactly.
Data bfloatsOf(const Call& call, int firstRank, int endRank) {
  std::vector<float> sums(2 * call.words());
  for (int rank = firstRank; rank < endRank; ++rank) {
    const Data random = blockOf(call, rank);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += static_cast<float>(random[i] % 16);
  }
  Data halves(call.block);
  for (size_t i = 0; i < sums.size(); ++i) std::memcpy(&halves[2 * i], reinterpret_cast<uint8_t*>(&sums[i]) + 2, 2);
  return halves;
}

// Positive and finite 8-bit floats, which are in the order of their bytes.
Data largestFp8Of(const Call& call, int firstRank, int endRank) {
  Data largest(call.block);
  for (int rank = firstRank; rank < endRank; ++rank) {
    const auto keep = [](uint8_t most, uint8_t byte) { return std::max<uint8_t>(most, byte & 0x77); };
    std::ranges::transform(largest, blockOf(call, rank), largest.begin(), keep);
  }
  return largest;
}

// Rank 0 holds a word over and over that a tap can look for, and the others hold zeros.
Data markedOf(const Call& call, int rank) {
  constexpr uint32_t kMarker = 0x7261429E;
  return bytesOf(std::vector<uint32_t>(call.words(), rank == 0 ? kMarker : 0), call.block);
}

void sumWords(const Call& c) {
  check(ncclAllReduce(c.input, c.output, c.words(), ncclUint32, ncclSum, c.comm, c.stream));
}

Data prefixOf(Data data, size_t bytes) {
  data.resize(bytes);
  return data;
}

// Of a root's block, in whole words if the block is.
size_t unevenBytes(const Call& c, int root) {
  const size_t divisor = 1 + 2 * ((root + c.seed) % c.ranks);
  return c.block % 4 ? c.block / divisor : c.words() / divisor * 4;
}

// From nothing to a whole block.
size_t unevenBytes(const Call& c, int from, int to) { return c.block * ((2 * from + to + c.seed) % 4) / 3; }

void gatherAll(const Call& c) { check(ncclAllGather(c.input, c.output, c.block, ncclUint8, c.comm, c.stream)); }
Data allBlocks(const Call& c) {
  return joined(c.ranks, [&](int rank) { return blockOf(c, rank); });
}

void sendToNext(const Call& c) { exchange(c, (c.rank + 1) % c.ranks, 0, (c.rank + c.ranks - 1) % c.ranks, 0); }
Data previousBlock(const Call& c) { return blockOf(c, (c.rank + c.ranks - 1) % c.ranks); }

Data blocksForThisRank(const Call& c) {
  return joined(c.ranks, [&](int rank) { return blockOf(c, rank, c.rank); });
}

// As PyTorch gathers tensors of unequal sizes.
void broadcastFromEach(const Call& c) {
  uint8_t* output = c.output;
  for (int root = 0; root < c.ranks; output += unevenBytes(c, root++)) {
    check(ncclBroadcast(c.input, output, unevenBytes(c, root), ncclUint8, root, c.comm, c.stream));
  }
}
Data unevenBlocks(const Call& c) {
  return joined(c.ranks, [&](int root) { return prefixOf(blockOf(c, root), unevenBytes(c, root)); });
}

void reduceToEach(const Call& c) {
  for (int root = 0; root < c.ranks; ++root) {
    check(ncclReduce(c.input + root * c.block, c.output, unevenBytes(c, root) / 4, ncclUint32, ncclSum, root, c.comm,
                     c.stream));
  }
}

void exchangeUnevenly(const Call& c) {
  uint8_t* output = c.output;
  for (int peer = 0; peer < c.ranks; output += unevenBytes(c, peer++, c.rank)) {
    check(ncclSend(c.input + peer * c.block, unevenBytes(c, c.rank, peer), ncclUint8, peer, c.comm, c.stream));
    check(ncclRecv(output, unevenBytes(c, peer, c.rank), ncclUint8, peer, c.comm, c.stream));
  }
}

constexpr std::pair<void (*)(const Call&), Data (*)(const Call&)> kMedley[] = {
    {sumWords, [](const Call& c) { return sumOf(c); }},
    {gatherAll, allBlocks},
    {broadcastFromEach, unevenBlocks},
    {sendToNext, previousBlock},
};

void enqueueMedley(const Call& whole) {
  Call part = whole;
  for (const auto& [enqueue, expected] : kMedley) {
    enqueue(part);
    part.output += expected(part).size();
  }
}

struct Operation {
  std::string_view name;
  bool sums, blockForEachRank;
  void (*enqueue)(const Call&);
  Data (*expected)(const Call&);
  Data (*input)(const Call&) = nullptr;  // else random bytes
};

const Operation kOperations[] = {
    {"allreduce", true, false, sumWords, [](const Call& c) { return sumOf(c); }},
    {"marked", true, false, sumWords, [](const Call& c) { return markedOf(c, 0); },
     [](const Call& c) { return markedOf(c, c.rank); }},
    {"floats", true, false,
     [](const Call& c) { check(ncclAllReduce(c.input, c.output, c.words(), ncclFloat, ncclSum, c.comm, c.stream)); },
     [](const Call& c) { return floatsOf(c, 0, c.ranks); },
     [](const Call& c) { return floatsOf(c, c.rank, c.rank + 1); }},
    {"bfloats", true, false,
     [](const Call& c) {
       check(ncclAllReduce(c.input, c.output, 2 * c.words(), ncclBfloat16, ncclSum, c.comm, c.stream));
     },
     [](const Call& c) { return bfloatsOf(c, 0, c.ranks); },
     [](const Call& c) { return bfloatsOf(c, c.rank, c.rank + 1); }},
    {"ints", true, false,
     [](const Call& c) { check(ncclAllReduce(c.input, c.output, c.words(), ncclInt32, ncclSum, c.comm, c.stream)); },
     [](const Call& c) { return sumOf(c); }},
    {"fp8", false, false,
     [](const Call& c) { check(ncclAllReduce(c.input, c.output, c.block, ncclFloat8e4m3, ncclMax, c.comm, c.stream)); },
     [](const Call& c) { return largestFp8Of(c, 0, c.ranks); },
     [](const Call& c) { return largestFp8Of(c, c.rank, c.rank + 1); }},
    {"reduce", true, false,
     [](const Call& c) {
       check(ncclReduce(c.input, c.output, c.words(), ncclUint32, ncclSum, c.root(), c.comm, c.stream));
     },
     [](const Call& c) { return c.rank == c.root() ? sumOf(c) : Data(); }},
    {"reducescatter", true, true,
     [](const Call& c) {
       check(ncclReduceScatter(c.input, c.output, c.words(), ncclUint32, ncclSum, c.comm, c.stream));
     },
     [](const Call& c) { return sumOf(c, c.rank); }},
    {"allgather", false, false, gatherAll, allBlocks},
    {"broadcast", false, false,
     [](const Call& c) { check(ncclBroadcast(c.input, c.output, c.block, ncclUint8, c.root(), c.comm, c.stream)); },
     [](const Call& c) { return blockOf(c, c.root()); }},
    {"sendrecv", false, false, sendToNext, previousBlock},
    {"alltoall", false, true,
     [](const Call& c) {
       for (int peer = 0; peer < c.ranks; ++peer) exchange(c, peer, peer * c.block, peer, peer * c.block);
     },
     blocksForThisRank},
    {"exchange", false, true,
     [](const Call& c) { check(ncclAlltoAll(c.input, c.output, c.block, ncclUint8, c.comm, c.stream)); },
     blocksForThisRank},
    {"gather", false, false,
     [](const Call& c) { check(ncclGather(c.input, c.output, c.block, ncclUint8, c.root(), c.comm, c.stream)); },
     [](const Call& c) { return c.rank == c.root() ? allBlocks(c) : Data(); }},
    {"scatter", false, true,
     [](const Call& c) { check(ncclScatter(c.input, c.output, c.block, ncclUint8, c.root(), c.comm, c.stream)); },
     [](const Call& c) { return blockOf(c, c.root(), c.rank); }},
    {"broadcasts", false, false, broadcastFromEach, unevenBlocks},
    {"reduces", true, true, reduceToEach,
     [](const Call& c) { return prefixOf(sumOf(c, c.rank), unevenBytes(c, c.rank)); }},
    {"alltoallv", false, true, exchangeUnevenly,
     [](const Call& c) {
       return joined(c.ranks,
                     [&](int rank) { return prefixOf(blockOf(c, rank, c.rank), unevenBytes(c, rank, c.rank)); });
     }},
    {"medley", true, false, enqueueMedley,
     [](const Call& c) { return joined(std::size(kMedley), [&](int part) { return kMedley[part].second(c); }); }},
};

void expectEqual(const char* what, const void* device, const Data& expected) {
  Data actual(expected.size());
  check(cudaMemcpy(actual.data(), device, actual.size(), cudaMemcpyDeviceToHost));
  if (actual == expected) return;
  const size_t at = std::ranges::mismatch(actual, expected).in1 - actual.begin();
  throw std::runtime_error(concat("byte ", at, " of the ", what, " is ", +actual[at], ", not ", +expected[at]));
}

}  // namespace

void check(ncclResult_t result) {
  if (result != ncclSuccess) throw NcclError(ncclGetErrorString(result));
}

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

Operations::Operations() {
  check(cudaStreamCreate(&stream_));
  int release = 0;
  check(ncclGetVersion(&release));
  for (void** buffer : {&input_, &output_}) {
    release >= NCCL_VERSION(2, 19, 0) ? check(ncclMemAlloc(buffer, kBufferBytes))
                                      : check(cudaMalloc(buffer, kBufferBytes));
  }
}

void Operations::runAndCheck(const std::string& name, size_t bytes, ncclComm_t comm) {
  const auto* const operation = std::ranges::find(kOperations, name, &Operation::name);
  if (operation == std::end(kOperations)) throw std::invalid_argument("no such operation");
  Call call{bytes, 0, 0, ++calls_, comm, stream_, static_cast<uint8_t*>(input_), static_cast<uint8_t*>(output_)};
  if (operation->sums) call.block = call.words() * 4;
  check(ncclCommUserRank(comm, &call.rank));
  check(ncclCommCount(comm, &call.ranks));

  const Data input = joined(operation->blockForEachRank ? call.ranks : 1, [&](int index) {
    return operation->input ? operation->input(call) : blockOf(call, call.rank, index);
  });
  Data expected = operation->expected(call);
  expected.resize(expected.size() + kGuardBytes, kUntouched);
  if (std::max(input.size(), expected.size()) > kBufferBytes) throw std::invalid_argument("too large for the buffers");
  check(cudaMemcpy(input_, input.data(), input.size(), cudaMemcpyHostToDevice));
  check(cudaMemset(output_, kUntouched, expected.size()));

  check(ncclGroupStart());
  operation->enqueue(call);
  check(ncclGroupEnd());
  wait(comm);
  expectEqual("result", output_, expected);
  expectEqual("input", input_, input);
}

// After an error NCCL's kernel spins on, so a plain synchronisation would never return.
void Operations::wait(ncclComm_t comm) const {
  for (cudaError_t state = cudaErrorNotReady; state == cudaErrorNotReady; std::this_thread::sleep_for(kPause)) {
    state = cudaStreamQuery(stream_);
    if (state != cudaErrorNotReady) check(state);
    ncclResult_t error = ncclSuccess;
    check(ncclCommGetAsyncError(comm, &error));
    check(error);
  }
}

}  // namespace hushring::test
