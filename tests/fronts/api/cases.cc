#include "fronts/api/cases.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

namespace hushring::test {
namespace {

constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr size_t kGuardBytes = 64;
constexpr uint8_t kUntouched = 0xEE;

uint64_t scramble(uint64_t seed, uint64_t index) {
  uint64_t bits = (seed * 0x2545F4914F6CDD1D + index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 31) * 0xD6E8FEB86659FD93;
  return bits ^ bits >> 32;
}

// Rounds a normal float, or zero, to nearest even.
uint16_t shorten(float value, int fractionBits) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const int dropped = 23 - fractionBits;
  uint32_t magnitude = bits & INT32_MAX;
  if (magnitude != 0 && fractionBits == 10) magnitude -= (127 - 15) << 23;
  magnitude += (1U << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
  return (bits >> 31 << 15) | magnitude >> dropped;
}

uint64_t floatBits(hushring_type type, double value) {
  if (type == HUSHRING_FLOAT64) return std::bit_cast<uint64_t>(value);
  const auto single = static_cast<float>(value);
  return type == HUSHRING_FLOAT32 ? std::bit_cast<uint32_t>(single)
                                  : shorten(single, type == HUSHRING_FLOAT16 ? 10 : 7);
}

// These two give an element of the reduction over ranks [first, end).
uint64_t reduceFloats(const Case& what, int first, int end, uint64_t index) {
  constexpr double kValues[] = {-2, -1, -0.5, 0.5, 1, 2};
  double total = 0;
  for (int rank = first; rank < end; ++rank) {
    const double value = kValues[scramble(what.seed * 64 + rank, index) % std::size(kValues)];
    total = rank == first              ? value
            : what.op == HUSHRING_PROD ? total * value
            : what.op == HUSHRING_MAX  ? std::max(total, value)
            : what.op == HUSHRING_MIN  ? std::min(total, value)
                                       : total + value;
  }
  return floatBits(what.type, what.op == HUSHRING_AVG ? total / (end - first) : total);
}

uint64_t reduceIntegers(const Case& what, int first, int end, uint64_t index) {
  const int spare = 64 - 8 * static_cast<int>(kSizes[what.type]);
  const bool isSigned = what.type == HUSHRING_INT8 || what.type == HUSHRING_INT32 || what.type == HUSHRING_INT64;
  const auto valueOf = [&](uint64_t bits) {
    return isSigned ? __int128{static_cast<int64_t>(bits << spare) >> spare} : __int128{bits << spare >> spare};
  };
  uint64_t a = scramble(what.seed * 64 + first, index);
  for (int rank = first + 1; rank < end; ++rank) {
    const uint64_t b = scramble(what.seed * 64 + rank, index);
    const bool less = valueOf(a) < valueOf(b);
    const uint64_t byOperation[] = {a + b, a * b, less ? b : a, less ? a : b, a + b, a & b, a | b, a ^ b};
    a = byOperation[what.op];
  }
  return what.op == HUSHRING_AVG ? static_cast<uint64_t>(valueOf(a) / (end - first)) : a;
}

void append(Data& data, const Case& what, int firstRank, int endRank, uint64_t firstIndex, uint64_t count) {
  const size_t size = kSizes[what.type], start = data.size();
  data.resize(start + count * size);
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t bits =
        (isFloat(what.type) ? reduceFloats : reduceIntegers)(what, firstRank, endRank, firstIndex + i);
    std::memcpy(&data[start + i * size], &bits, size);
  }
}

void call(Comm& comm, const Case& c, const void* in, void* out) {
  const uint64_t* const counts = c.counts.data();
  if (c.kind == Kind::kAllreduce) {
    if (c.blocking) return comm.allreduce(in, out, c.count, c.type, c.op);
    comm.iallreduce(in, out, c.count, c.type, c.op).wait();
  } else if (c.kind == Kind::kBroadcast) {
    if (c.blocking) return comm.broadcast(in, out, c.count, c.type, c.root);
    comm.ibroadcast(in, out, c.count, c.type, c.root).wait();
  } else if (c.kind == Kind::kReduceScatter && c.counts.empty()) {
    if (c.blocking) return comm.reduceScatter(in, out, c.count, c.type, c.op);
    comm.ireduceScatter(in, out, c.count, c.type, c.op).wait();
  } else if (c.kind == Kind::kReduceScatter) {
    if (c.blocking) return comm.reduceScatterv(in, out, counts, c.type, c.op);
    comm.ireduceScatterv(in, out, counts, c.type, c.op).wait();
  } else if (c.counts.empty()) {
    if (c.blocking) return comm.allgather(in, out, c.count, c.type);
    comm.iallgather(in, out, c.count, c.type).wait();
  } else {
    if (c.blocking) return comm.allgatherv(in, out, counts, c.type);
    comm.iallgatherv(in, out, counts, c.type).wait();
  }
}

std::string describe(const Case& what) {
  using std::to_string;
  std::string text = "kind " + to_string(static_cast<int>(what.kind)) + ", type " + to_string(what.type) + ", op " +
                     to_string(what.op) + ", root " + to_string(what.root) + (what.inPlace ? ", in place" : "") +
                     ", count " + to_string(what.count);
  for (const uint64_t count : what.counts) text += ' ' + to_string(count);
  return text;
}

}  // namespace

const Memory kHostMemory = {
    [](size_t bytes) { return std::shared_ptr<uint8_t>(new uint8_t[bytes], std::default_delete<uint8_t[]>()); },
    [](void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }};

Buffer::Buffer(const Data& contents, const Memory& memory)
    : memory_(&memory), size_(contents.size()), data_(memory.allocate(size_)) {
  write(contents);
}

void Buffer::write(const Data& contents, size_t offset) {
  if (!contents.empty()) memory_->copy(data() + offset, contents.data(), contents.size());
}

Data Buffer::read() const {
  Data contents(size_);
  if (size_ > 0) memory_->copy(contents.data(), data(), size_);
  return contents;
}

Data pattern(size_t bytes, uint64_t seed) {
  Data data = inputOf({.count = bytes / 8 + 1, .type = HUSHRING_UINT64, .seed = seed}, 0);
  data.resize(bytes);
  return data;
}

bool isFloat(hushring_type type) { return type >= HUSHRING_FLOAT16; }

Case randomCase(std::mt19937_64& random, const Comm& comm, uint64_t largestCount) {
  const auto count = [&] { return random() % 4 == 0 ? random() % 2 : random() % (largestCount >> random() % 12 | 1); };
  Case what{.kind = static_cast<Kind>(random() % 4), .count = count()};
  if ((what.kind == Kind::kReduceScatter || what.kind == Kind::kAllgather) && random() % 2) {
    std::generate_n(std::back_inserter(what.counts), comm.size(), count);
  }
  what.type = static_cast<hushring_type>(random() % std::size(kSizes));
  what.op = static_cast<hushring_op>(random() % (1 + (isFloat(what.type) ? HUSHRING_AVG : HUSHRING_XOR)));
  what.root = static_cast<int>(random() % comm.size());
  what.seed = random();
  what.inPlace = random() >> comm.rank() & 1;
  what.blocking = random() >> comm.rank() & 1;
  return what;
}

Data inputOf(const Case& what, int rank) {
  Data data;
  append(data, what, rank, rank + 1, 0, what.count);
  return data;
}

Data reductionOf(const Case& what, int ranks) {
  Data data;
  append(data, what, 0, ranks, 0, what.count);
  return data;
}

std::string averageExtremes(Comm& comm, const Memory& memory) {
  std::string wrong;
  for (const auto& [type, fractionBits] :
       {std::pair{HUSHRING_FLOAT16, 10}, {HUSHRING_FLOAT32, 23}, {HUSHRING_FLOAT64, 52}, {HUSHRING_BFLOAT16, 7}}) {
    const size_t size = kSizes[type];
    const uint64_t sign = uint64_t{1} << (8 * size - 1), binade = uint64_t{1} << fractionBits, infinity = sign - binade;
    // Every rank holds the same. The large ones have few enough bits that no partial sum rounds.
    const uint64_t values[] = {infinity - binade / 4, (infinity - binade) | sign, 1, 5 | sign, binade, sign, infinity};
    Data block(std::size(values) * size), blocks;
    for (size_t i = 0; i < std::size(values); ++i) std::memcpy(&block[i * size], &values[i], size);
    for (int rank = 0; rank < comm.size(); ++rank) blocks.insert(blocks.end(), block.begin(), block.end());
    const Buffer all(blocks, memory), own(Data(block.size()), memory);
    comm.reduceScatter(all.data(), own.data(), std::size(values), type, HUSHRING_AVG);
    if (own.read() != block) wrong += "a reduce-scatter of type " + std::to_string(type) + "; ";
    comm.allreduce(all.data(), all.data(), all.size() / size, type, HUSHRING_AVG);
    if (all.read() != blocks) wrong += "an allreduce of type " + std::to_string(type) + "; ";
  }
  return wrong;
}

std::string run(Comm& comm, const Case& what) {
  const int rank = comm.rank(), ranks = comm.size();
  const std::vector<uint64_t> counts = what.counts.empty() ? std::vector(ranks, what.count) : what.counts;
  const auto before = [&](int end) { return std::accumulate(counts.begin(), counts.begin() + end, uint64_t{0}); };
  Data input, expected;
  size_t inputAt = 0, outputAt = 0;  // in place
  if (what.kind == Kind::kAllreduce) {
    input = inputOf(what, rank);
    expected = reductionOf(what, ranks);
  } else if (what.kind == Kind::kBroadcast) {
    input = inputOf(what, rank);
    expected = inputOf(what, what.root);
  } else if (what.kind == Kind::kReduceScatter) {
    append(input, what, rank, rank + 1, 0, before(ranks));
    append(expected, what, 0, ranks, before(rank), counts[rank]);
    outputAt = before(rank) * kSizes[what.type];
  } else {
    append(input, what, rank, rank + 1, 0, counts[rank]);
    for (int each = 0; each < ranks; ++each) append(expected, what, each, each + 1, 0, counts[each]);
    inputAt = before(rank) * kSizes[what.type];
  }

  // Both lie in one buffer, each with a guard behind it.
  if (!what.inPlace) {
    inputAt = 0;
    outputAt = input.size() + kGuardBytes;
  }
  Data image(std::max(inputAt + input.size(), outputAt + expected.size()) + kGuardBytes, kUntouched);
  std::ranges::copy(input, image.data() + inputAt);
  const Buffer buffer(image, *what.memory);
  call(comm, what, buffer.data() + inputAt, buffer.data() + outputAt);
  std::ranges::copy(expected, image.data() + outputAt);
  const Data found = buffer.read();
  if (found == image) return "";
  return describe(what) + ": byte " + std::to_string(std::ranges::mismatch(found, image).in1 - found.begin()) +
         " is wrong, with the output at " + std::to_string(outputAt);
}

}  // namespace hushring::test
